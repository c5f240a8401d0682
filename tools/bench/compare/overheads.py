"""What exact numerics, the control plane and starting up cost. No peer takes part."""

import contextlib
import functools
import re
import shutil
import subprocess
import tempfile
import time
from collections import Counter
from dataclasses import asdict
from pathlib import Path

from tools.bench.compare.programs import RunError, say
from tools.bench.compare.results import OURS, Figures
from tools.bench.compare.session import Session
from tools.bench.compare.work import Work
from tools.bench.shape import ANYSHARD, WIDTHS, real_model, write_checkpoint
from tools.bench.timeline import control_share

CONTROL_FIGURES = {
    "share": "Share of a decode step spent outside kernels, including tracing",
    "cpu": "Share of decoding's CPU time used by the coordinator and helper threads",
}
RANK_THREADS = "anyshard-rank"


def measure_numerics(session: Session) -> None:
    say("numerics")
    work = session.sized(Work("qwen3-0.6b", "int4", 512, 64))
    contestants = {
        mode: functools.partial(session.rates, work, "--numerics", mode)
        for mode in ("exact", "fast")
    }
    session.measure("numerics", {"work": asdict(work)}, contestants, session.rounds)


def thread_times(pid: int) -> Counter[str]:
    """Nanoseconds on a CPU so far, by thread name, for a process and its children."""
    times: Counter[str] = Counter()
    with contextlib.suppress(OSError):  # It may just have ended.
        for task in Path(f"/proc/{pid}/task").iterdir():
            name = (task / "comm").read_text().strip()
            times[name] += int((task / "schedstat").read_text().split()[0])
            for child in (task / "children").read_text().split():
                times += thread_times(int(child))
    return times


def other_threads_share(session: Session, work: Work) -> float:
    """The control plane's threads preempt kernels, so a timeline cannot show them."""
    tokens = 256
    command = [ANYSHARD, "bench", session.dummy_model(work.shape), "--load-format", "dummy"]
    command += [*WIDTHS[work.width], "--prefill", 1, "--decode", tokens, "--device", "cpu"]
    command += ["--threads", len(session.cpus), "--log-level", "error"]
    samples = []
    with subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, text=True) as run:
        while run.poll() is None:
            samples.append((time.monotonic(), thread_times(run.pid)))
            time.sleep(0.1)
        rate = re.search(r"decode_tokens_per_s +(\S+)", run.communicate()[0])
    if not rate:
        raise RunError(f"anyshard bench ended with {run.returncode}")
    # Decoding comes last, and its middle is clear of loading and of stopping.
    end, seconds = samples[-1][0], tokens / float(rate[1])
    middle = [times for at, times in samples if 0.25 < (end - at) / seconds < 0.9]
    spent = middle[-1] - middle[0] if middle else Counter()
    if not spent[RANK_THREADS]:
        raise RunError("/proc showed no CPU time of a rank while it decoded")
    return 1 - spent[RANK_THREADS] / spent.total()


def measure_control(session: Session) -> None:
    say("control")
    work = session.sized(Work("qwen3-0.6b", "int4", 1, 64))
    timeline = session.work_dir / "timeline.json"

    def share() -> Figures:
        session.bench(work, "--profile", timeline)
        return {"share": control_share(timeline), "cpu": other_threads_share(session, work)}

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
