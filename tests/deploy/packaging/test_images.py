"""The Dockerfile and the compose file, as far as they go without a container engine."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest

from tests.deploy.packaging.images import DOCKERFILE, Builder, read_stages
from tests.deploy.packaging.roots import GENERATE, MODEL, output
from tests.support.processes import ROOT, eventually
from tests.support.tools import tool

pytestmark = pytest.mark.full

COMPOSE = ROOT / "deploy/compose/compose.yaml"


def compose_config(**variables):
    command = [tool("docker-compose"), "--env-file", os.devnull, "-f", COMPOSE, "config"]
    return subprocess.run(
        [*command, "--format=json"], env=variables, capture_output=True, text=True
    )


@pytest.fixture(scope="module")
def services():
    result = compose_config(ANYSHARD_CLUSTER_TOKEN="0123456789abcdef0123456789abcdef")
    assert result.returncode == 0, result.stderr
    return json.loads(result.stdout)["services"]


@pytest.fixture(scope="module")
def builder(pristine_root, repository, tmp_path_factory):
    if "bookworm" not in (pristine_root / "usr/lib/os-release").read_text():
        pytest.skip("the images are based on Debian 12, and this machine is not")
    folder = tmp_path_factory.mktemp("images")
    yield Builder(pristine_root, repository, folder, {"ANYSHARD_CUDA_ARCHITECTURES": "80"})
    shutil.rmtree(folder)


def new_volume(image, folder):
    """The mount of a volume, which starts out with the permissions of the image's folder."""
    inside = image.root.env["HF_HOME"]
    return {inside: shutil.copytree(image.root / inside, folder)}


def test_compose_file_wants_a_token_and_opens_nothing_to_other_machines(services):
    assert "ANYSHARD_CLUSTER_TOKEN" in compose_config().stderr
    ports = [port for service in services.values() for port in service.get("ports", [])]
    assert {port["host_ip"] for port in ports} == {"127.0.0.1"}


def test_compose_file_agrees_with_the_files_that_it_names(services):
    build = services["worker"]["build"]
    assert Path(build["context"], build["dockerfile"]) == DOCKERFILE
    assert build["target"] in read_stages()

    mounted = {
        volume["target"]: Path(volume["source"])
        for service in services.values()
        for volume in service["volumes"]
        if volume["type"] == "bind"
    }
    scraping = mounted["/etc/prometheus"] / "prometheus.yml"
    output(tool("promtool"), "check", "config", scraping)
    assert "coordinator:8000" in scraping.read_text()
    provisioning = "".join(f.read_text() for f in mounted["/etc/grafana/provisioning"].glob("*/*"))
    assert "http://prometheus:9090" in provisioning
    (dashboards,) = [mounted[path] for path in mounted if f"path: {path}\n" in provisioning]
    assert list(dashboards.glob("*.json"))


def test_cpu_image_serves_as_the_compose_file_runs_it(builder, services, network, tmp_path):
    image = builder.build("cpu")
    volume = new_volume(image, tmp_path / "volume")
    assert list(volume) == [mount["target"] for mount in services["worker"]["volumes"]]
    confined = {"mounts": volume, "user": services["worker"]["user"], "read_only": True}
    # This also downloads the model, which `network` cannot reach.
    assert "Paris" in image.root.run(*image.entry_point, *GENERATE, **confined)

    (image.root / "etc/hosts").write_text("127.0.0.1 localhost coordinator\n")
    for name in ["coordinator", *["worker"] * services["worker"]["deploy"]["replicas"]]:
        command = [*image.entry_point, *services[name]["command"]]
        env = services[name]["environment"] | {"HF_HUB_OFFLINE": "1"}
        network.start(image.root.command(*command, env=env, **confined))
    eventually(network.healthy)
    cluster = json.loads(network.shell("curl -sSf 127.0.0.1:8000/v1/cluster"))
    assert len(cluster["workers"]) == 3
    request = {"prompt": "The capital of France is", "temperature": 0}
    assert "Paris" in network.shell(
        f"curl -sS 127.0.0.1:8000/v1/completions --json '{json.dumps(request)}'"
    )


def test_cpu_image_takes_vllms_arguments_and_listens_on_every_address(builder, network, tmp_path):
    image = builder.build("cpu")
    volume = new_volume(image, tmp_path / "volume")
    image.root.run(*image.entry_point, *GENERATE, mounts=volume)  # For the download.
    command = [*image.entry_point, "--model", MODEL]
    network.start(image.root.command(*command, env={"HF_HUB_OFFLINE": "1"}, mounts=volume))
    eventually(network.healthy)
    # A server on 127.0.0.1 would refuse this, as it would a published port.
    assert MODEL in network.shell("curl -sSf 127.0.0.2:8000/v1/models")


def test_cpu_image_keeps_the_notices(builder):
    assert (builder.build("cpu").root / "usr/share/doc/anyshard/third-party/libhwy-dev").exists()


def test_cuda_image_has_all_but_the_driver_and_runs_without_it(builder, tmp_path):
    image = builder.build("cuda")
    libraries = image.root.run("ldd", "/usr/lib/anyshard/libanyshard_cuda.so")
    assert "not found" not in libraries
    for name in ["libcublas", "libcublasLt", "libnccl"]:
        assert f"=> /usr/lib/anyshard/{name}.so" in libraries
    confined = {"mounts": new_volume(image, tmp_path / "volume"), "read_only": True}
    assert "Paris" in image.root.run(*image.entry_point, *GENERATE, user="4242:0", **confined)
