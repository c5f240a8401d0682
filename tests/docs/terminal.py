"""Runs blocks of the manual as a reader would, but on one machine and on loopback."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.processes import ANYSHARD, PATIENCE_S, ROOT

# What a reader would fill in. The files are written by the `anyshard` beside this one.
STAND_INS = {
    r"\bMODEL\b": "model",
    r"TOKEN=\.\.\.": "TOKEN=sesame",
    r"KEY=\.\.\.": "KEY=barley",
    r"\b0\.0\.0\.0\b": "127.0.0.1",
    r"\b(COORDINATOR|head|node0):50051\b": "$(<grpc.address)",
    r"\b127\.0\.0\.1:8000\b": "$(<http.address)",
    r"/shared/run\b": "run",
    r"/nvme/qwen\b": "model",
}
PYTHON_STAND_INS = {
    r"\bMODEL\b": '"model"',
    r"\b127\.0\.0\.1:50051\b": "{grpc}",
    r"\b127\.0\.0\.1:8000\b": "{http}",
    r"/shared/run\b": "run",
}


class Terminal:
    """A folder that looks like a built checkout. Leaving `with` kills all that was started."""

    def __init__(self, folder, model):
        self.folder = folder
        (folder / "model").symlink_to(model)
        (folder / "run").mkdir()
        (folder / "build/bin").mkdir(parents=True)
        (folder / "build/bin/anyshard").symlink_to(Path(__file__).with_name("anyshard"))
        # scripts/run is the real one, with nothing left to build.
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        (folder / "scripts/build").write_text("#!/bin/sh\n")
        inherited = {
            name: value
            for name, value in os.environ.items()
            if not re.fullmatch(r"ANYSHARD_.*|VLLM_API_KEY|\w+_proxy", name, re.IGNORECASE)
        }
        self.env = inherited | {
            "PATH": f"{folder}/build/bin:{os.environ['PATH']}",
            "ANYSHARD": str(ANYSHARD.resolve()),
            "ANYSHARD_CUDA": "OFF",
            "HF_HUB_OFFLINE": "1",
        }

    def shell(self, script, machines=1):
        """Returns the standard output. A `worker` command is run on each of `machines`."""
        for pattern, stand_in in STAND_INS.items():
            script = re.sub(pattern, stand_in, script)
        return self._run(["bash", "-eo", "pipefail", "-c", script], MACHINES=str(machines))

    def python(self, script, **env):
        addresses = {name: self.read(f"{name}.address").strip() for name in ["grpc", "http"]}
        for pattern, stand_in in PYTHON_STAND_INS.items():
            script = re.sub(pattern, stand_in.format(**addresses), script)
        return self._run([sys.executable, "-c", script], **env)

    def read(self, name):
        return (self.folder / name).read_text()

    def _run(self, command, **env):
        # Ranks that have a CPU each spin while they wait, which crawls beside other tests.
        cpu = max(os.sched_getaffinity(0))
        result = subprocess.run(
            ["taskset", "--cpu-list", str(cpu), *command],
            cwd=self.folder,
            env=self.env | env,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=3 * PATIENCE_S,
            process_group=self._leader.pid,
        )
        assert result.returncode == 0, "\n".join([command[-1], result.stderr, self._logs()])
        return result.stdout

    def _logs(self):
        return "".join(log.read_text() for log in self.folder.glob("*.log"))

    def __enter__(self):
        # It takes its group along once its input closes, so also if the tests are killed.
        self._leader = subprocess.Popen(
            ["sh", "-c", "cat; kill -KILL 0"], stdin=subprocess.PIPE, process_group=0
        )
        return self

    def __exit__(self, *_):
        self._leader.communicate()
        assert "Sanitizer" not in self._logs(), self._logs()
