# The fields of other projects' kinds that the chart uses, from the definitions of
# LeaderWorkerSet 0.9 and the Prometheus Operator. The API server refuses any other field.
LeaderWorkerSet:
  group: leaderworkerset.x-k8s.io
  spec:
    replicas: integer
    startupPolicy: LeaderCreated|LeaderReady
    rolloutStrategy:
      type: string
      rollingUpdateConfiguration: {maxSurge: integer, maxUnavailable: integer}
    leaderWorkerTemplate:
      size: integer
      restartPolicy: RecreateGroupOnPodRestart|RecreateGroupAfterStart|None
      leaderTemplate: object
      workerTemplate: object
ServiceMonitor:
  group: monitoring.coreos.com
  spec:
    selector: {matchLabels: object}
    endpoints:
      - port: string
        path: string
        interval: string
        scheme: http|https
        relabelings:
          - {action: string, sourceLabels: [string], separator: string, targetLabel: string}
        tlsConfig:
          serverName: string
          ca: {secret: {name: string, key: string}}
PrometheusRule:
  group: monitoring.coreos.com
  spec:
    groups:
      - name: string
        rules:
          - {alert: string, expr: string, for: string, labels: object, annotations: object}
