""".ci/run has its steps overlap, and must not lose the verdict of any."""

import shutil
import subprocess

import pytest

from tests.support.processes import ROOT


@pytest.mark.parametrize("failing", [None, "test", "lint", "sanitize", "install"])
def test_fails_if_any_step_does_and_shows_its_output(tmp_path, failing):
    def step(name):
        return f"echo {name} spoke; {'false' if name == failing else 'true'}"

    shutil.copytree(ROOT / ".ci", tmp_path / ".ci")
    scripts = shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    with (scripts / "common.sh").open("a") as common:
        common.write("install_lint_packages() { :; }\n")
        common.write(f"install_python_packages() {{ {step('install')}; }}\n")
    for name in ["test", "lint", "sanitize"]:
        (scripts / name).write_text(f"#!/bin/sh\n{step(name)}\n")

    result = subprocess.run(["bash", ".ci/run"], cwd=tmp_path, capture_output=True, text=True)
    assert (result.returncode == 0) == (failing is None)
    assert f"{failing or 'lint'} spoke" in result.stdout + result.stderr
