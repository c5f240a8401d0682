"""What exact numerics, the control plane and starting up cost. No peer takes part."""

import functools
import shutil
import subprocess
import tempfile
import time
from dataclasses import asdict
from pathlib import Path

from tests.bench.compare.programs import RunError, say
from tests.bench.compare.results import OURS, Figures
from tests.bench.compare.session import Session
from tests.bench.compare.work import Work
from tests.bench.shape import ANYSHARD, WIDTHS, real_model, write_checkpoint
from tests.bench.timeline import control_share

# The most that each may take.
EXACT_TARGETS = {"prefill": 0.05, "decode": 0.02}
CONTROL_TARGET = 0.03


def start_target(checkpoint_bytes: int) -> float:
    return 0.5 + checkpoint_bytes / 1e9


def measure_numerics(session: Session) -> None:
    say("numerics")
    work = session.sized(Work("qwen3-0.6b", "int4", 512, 64))
    contestants = {
        mode: functools.partial(session.rates, work, "--numerics", mode)
        for mode in ("exact", "fast")
    }
    session.measure("numerics", {"work": asdict(work)}, contestants, session.rounds)


def measure_control(session: Session) -> None:
    say("control")
    work = session.sized(Work("qwen3-0.6b", "int4", 1, 64))
    timeline = session.work_dir / "timeline.json"

    def share() -> Figures:
        session.bench(work, "--profile", timeline)
        return {"share": control_share(timeline)}

    session.measure("control", {"work": asdict(work)}, {OURS: share}, session.rounds)


def time_to_first_token(model: Path, width: str, threads: int) -> Figures:
    command = [ANYSHARD, "generate", model, "--prompt", "Hello there", "--max-tokens", 1]
    command += ["--device", "cpu", "--threads", threads, *WIDTHS[width]]
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        start = time.monotonic()
        with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log) as run:
            assert run.stdout is not None
            printed = run.stdout.read(1)
            seconds = time.monotonic() - start
            run.stdout.read()
        if run.returncode != 0 or not printed:
            log.seek(0)
            raise RunError(f"anyshard generate gave no token:\n{log.read()[-500:]}")
    return {"seconds": seconds}


def measure_start(session: Session) -> None:
    real = real_model()
    random = write_checkpoint(session.work_dir / "checkpoint")
    # `generate` wants some tokenizer.
    shutil.copyfile(real / "tokenizer.json", random / "tokenizer.json")
    for title, model in {"SmolLM2-135M": real, "Qwen3-0.6B": random}.items():
        say(name := f"start/{title}")
        size = 0
        with (model / "model.safetensors").open("rb") as file:
            while piece := file.read(1 << 24):  # Into the page cache.
                size += len(piece)
        contestants = {
            width: functools.partial(time_to_first_token, model, width, len(session.cpus))
            for width in session.widths
        }
        session.measure(name, {"bytes": size}, contestants, session.rounds)
