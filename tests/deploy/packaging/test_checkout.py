"""What people do with a git URL."""

import json
import re
import sys

import pytest

from tests.deploy.packaging.roots import GENERATE, output, share_compiler_cache
from tests.support.processes import ROOT, Server, eventually

pytestmark = pytest.mark.full

README = (ROOT / "README.md").read_text()


def clone_into(root, repository):
    root.install("git")
    root.run("git", "clone", "file:///origin", "/anyshard", mounts={"/origin": repository})
    root.folder = "/anyshard"
    return root


@pytest.fixture
def clone(root, repository):
    """A clean root, whose working folder is a new clone."""
    share_compiler_cache(clone_into(root, repository))
    return root


def assert_run_command_serves(clone, network):
    assert re.search(r"^scripts/run( +#.*)?$", README, re.MULTILINE)
    assert "Paris" in clone.run("scripts/run", *GENERATE)

    network.start(clone.command("scripts/run", env={"HF_HUB_OFFLINE": "1"}))
    eventually(network.healthy)
    request = re.search(r"^curl .*?[^\\]$", README, re.MULTILINE | re.DOTALL)[0]
    # The answer is sampled, and may begin with a quotation mark.
    reply = network.shell(request)
    assert re.search(r"\w", json.loads(reply)["choices"][0]["message"]["content"]), reply


def test_readme_run_command_serves_in_a_clean_root(clone, network):
    assert_run_command_serves(clone, network)


def test_readme_run_command_serves_in_a_clean_debian_13(debian_13, repository, network):
    assert_run_command_serves(clone_into(debian_13, repository), network)


def test_readme_test_command_passes_in_a_clean_root(clone):
    assert re.search(r"^scripts/test( +#.*)?$", README, re.MULTILINE)
    log = clone.run("scripts/test")
    assert "100% tests passed" in log
    assert re.search(r"=+ \d+ passed", log)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_python_client_installs_with_its_dependencies(origin, repository, real_model, tmp_path):
    if origin == "wheel":
        script = repository / "scripts/package"
        source = output("env", f"ANYSHARD_BUILD_DIR={tmp_path}/build", script, "wheel").strip()
    else:
        source = f"git+file://{repository}#subdirectory=sdk/python"
    output(sys.executable, "-m", "venv", tmp_path / "venv")
    output(tmp_path / "venv/bin/pip", "install", source)

    example = [tmp_path / "venv/bin/python", "-I", ROOT / "sdk/python/examples/ask.py"]
    with Server(real_model) as server:
        answer = output(*example, server.ready().grpc_address, "What is the capital of France?")
    assert "Paris" in answer
