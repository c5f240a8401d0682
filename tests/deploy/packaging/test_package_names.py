"""Which packages the scripts ask for, with stand-ins for apt and dpkg."""

import os
import subprocess

import pytest

from tests.support.processes import ROOT

PROGRAMS = {
    "sudo": 'exec "$@"',
    "dpkg-query": 'printf "installed %s\\n" $INSTALLED',
    # It knows no package before the first update.
    "apt-cache": 'test -e updated && printf "%s\\n" $AVAILABLE | grep -xF "$2"',
    "apt-get": 'case "$*" in *update) touch updated ;; *) echo "$@" >asked ;; esac',
}
OLD, NEW = "libboost1.81-dev", "libboost1.83-dev"


@pytest.mark.parametrize(
    ("available", "installed", "wanted"),
    [([OLD], "", [OLD]), ([NEW], "", [NEW]), ([OLD, NEW], "", [OLD]), ([OLD, NEW], NEW, [])],
)
def test_of_several_names_it_installs_one_that_apt_has(available, installed, wanted, tmp_path):
    for name, script in PROGRAMS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    env = {"AVAILABLE": " ".join(available), "INSTALLED": installed}
    env["PATH"] = f"{tmp_path}:{os.environ['PATH']}"
    script = '. "$0" && install_packages "${product_packages[@]}"'
    command = ["bash", "-c", script, ROOT / "scripts/common.sh"]
    subprocess.run(command, env=os.environ | env, cwd=tmp_path, check=True)
    asked = (tmp_path / "asked").read_text().split()
    assert [name for name in asked if "boost" in name] == wanted
    assert {"cmake", "pkg-config"} <= set(asked)
