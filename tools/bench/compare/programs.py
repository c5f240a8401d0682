"""Runs the programs under comparison, on chosen CPUs."""

import contextlib
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

# Only turns a hang into a failure.
PATIENCE_S = 1200


class RunError(Exception):
    """A program failed, or did not do what was asked."""


def say(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def output_of(*command: object, cwd: Path | None = None, env: dict[str, str] | None = None) -> str:
    words = [str(word) for word in command]
    try:
        result = subprocess.run(
            words,
            capture_output=True,
            encoding="utf-8",
            errors="replace",
            timeout=PATIENCE_S,
            cwd=cwd,
            env=os.environ | (env or {}),
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise RunError(str(error)) from error
    if result.returncode != 0:
        ending = "\n".join(result.stderr.splitlines()[-8:])
        raise RunError(f"{shlex.join(words)[:400]} ended with {result.returncode}:\n{ending}")
    # Some versions of the peers print their tables as logs.
    return result.stdout or result.stderr


def one_cpu_per_core() -> list[int]:
    """Of the CPUs that this process may use."""
    cores: dict[str, int] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        siblings = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        cores.setdefault(siblings.read_text() if siblings.exists() else str(cpu), cpu)
    return list(cores.values())


@contextlib.contextmanager
def confined(cpus: Sequence[int]) -> Iterator[None]:
    """Programs started meanwhile run on these CPUs alone."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
