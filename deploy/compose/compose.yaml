# A coordinator, three CPU workers, Prometheus and Grafana. From this folder:
#
#   echo "ANYSHARD_CLUSTER_TOKEN=$(openssl rand -hex 32)" >.env
#   docker compose up --build
#
# The API is on port 8000, Grafana on 3000 and Prometheus on 9090, for this machine only.

name: anyshard

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-anyshard: &anyshard
  <<: *confined
  build:
    context: ../..
    dockerfile: deploy/docker/Dockerfile
    target: cpu
  user: "65532:65532"
  read_only: true
  # Process 1 would ignore SIGTERM while it downloads.
  init: true
  environment:
    ANYSHARD_CLUSTER_TOKEN: ${ANYSHARD_CLUSTER_TOKEN:?put a secret in .env, as the top of compose.yaml shows}
    HF_TOKEN: ${HF_TOKEN:-}
  volumes: ["models:/root/.cache/huggingface"]
  # Longer than --drain-timeout.
  stop_grace_period: 30s

services:
  coordinator:
    <<: *anyshard
    command:
      - coordinator
      - ${MODEL:-HuggingFaceTB/SmolLM2-135M-Instruct}
      - --workers=${WORKERS:-3}
      - --host=0.0.0.0
      # The ports below are for this machine only. Prometheus calls it by the service's name.
      - --allow-unauthenticated-clients
      - --allowed-hosts=coordinator
    # So that it stops first, and its requests finish while there are workers.
    depends_on: [worker]
    ports: ["127.0.0.1:8000:8000", "127.0.0.1:50051:50051"]

  worker:
    <<: *anyshard
    command: [worker, "--coordinator=coordinator:50051"]
    deploy:
      replicas: ${WORKERS:-3}

  prometheus:
    <<: *confined
    image: prom/prometheus:v3.5.0
    read_only: true
    volumes: ["../prometheus:/etc/prometheus:ro", "metrics:/prometheus"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    <<: *confined
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
    volumes:
      - ../grafana/provisioning:/etc/grafana/provisioning:ro
      - ../grafana/dashboards:/var/lib/grafana/dashboards:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  models:
  metrics:
