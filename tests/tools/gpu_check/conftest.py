import fcntl
import os
import subprocess
import sys

import pytest

from tests.support.processes import BIN_DIR, ROOT


@pytest.fixture(scope="session")
def bundle(tmp_path_factory):
    """The emulated bundle, unpacked outside the checkout. Do not edit it."""
    base = tmp_path_factory.getbasetemp()
    # Once for all test processes.
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "a bundle"
    folder.mkdir(exist_ok=True)
    unpacked = folder / "anyshard-gpu-check"
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not unpacked.exists():
            pack = [sys.executable, "-m", "tools.gpu_check.pack", "--emulated"]
            # Two layers of SmolLM2 are slow enough.
            pack += [BIN_DIR.parent, folder / "packed", "--layers", "2"]
            archive = subprocess.check_output(pack, cwd=ROOT, text=True).strip()
            assert os.path.getsize(archive) < 50e6
            subprocess.run(["tar", "-xf", archive], cwd=folder, check=True)
    return unpacked
