"""Compares the automatic plan with equal shares, on two workers of which one has half a core.

Each worker is pinned to a core, and one is put in a cgroup as `docker run --cpus 0.5` would. That
takes the right to make cgroups. Prints medians. Run it on an idle machine:

    python -m tools.bench.unequal [--model MODEL]
"""

import argparse
import contextlib
import os
import statistics
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from tools.bench.recovery import MODEL, cluster, generate, prompt_of

PERIOD_US, STREAMS = 100_000, 16
PLANS = {"--tp 2": ["--tp", "2"], "automatic": ["--workers", "2"]}


@contextlib.contextmanager
def cpu_quota(share: float) -> Iterator[list[str]]:
    """Gives the prefix of a command that is held to `share` of a core."""
    root = Path("/sys/fs/cgroup")
    quota = round(share * PERIOD_US)
    if (root / "cgroup.controllers").exists():
        settings = {"cpu.max": f"{quota} {PERIOD_US}"}
    else:
        root /= "cpu"
        settings = {"cpu.cfs_period_us": str(PERIOD_US), "cpu.cfs_quota_us": str(quota)}
    group = root / f"anyshard-unequal-{os.getpid()}"
    with contextlib.ExitStack() as stack:
        try:
            group.mkdir()
            stack.callback(group.rmdir)
            for name, value in settings.items():
                (group / name).write_text(value)
        except OSError as error:
            raise SystemExit(f"cannot make a cgroup with a CPU quota: {error}") from error
        yield ["sh", "-c", 'echo $$ >"$0" && exec "$@"', str(group / "cgroup.procs")]


def measure(rpc: Any, prompt_tokens: int, tokens: int) -> dict[str, float]:
    prompt = prompt_of(rpc, prompt_tokens)
    list(generate(rpc, prompt[:16], 4))
    start = time.perf_counter()
    times = [arrival for _, arrival in generate(rpc, prompt, tokens)]
    batch_start = time.perf_counter()
    with ThreadPoolExecutor(STREAMS) as pool:
        list(pool.map(lambda _: list(generate(rpc, prompt[:4], tokens)), range(STREAMS)))
    return {
        "prefill": prompt_tokens / (times[0] - start),
        "decode": (tokens - 1) / (times[-1] - times[0]),
        f"{STREAMS} streams": STREAMS * tokens / (time.perf_counter() - batch_start),
    }


def describe(status: Any) -> str:
    return "; ".join(
        f"stage {worker['stage']} with {int(worker['weight_bytes']) / 2**20:.0f} MiB"
        if "rank" in worker
        else "a spare"
        for worker in status["workers"]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--share", type=float, default=0.5)
    parser.add_argument("--prompt", type=int, default=512)
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    cpus = sorted(os.sched_getaffinity(0))
    if len(cpus) < 2:
        raise SystemExit("this needs two cores")
    full, slow = (["taskset", "--cpu-list", str(cpu)] for cpu in cpus[:2])
    results: dict[str, list[dict[str, float]]] = {plan: [] for plan in PLANS}
    with cpu_quota(arguments.share) as held:
        for _ in range(arguments.rounds):
            for plan, flags in PLANS.items():
                with cluster(arguments.model, flags, [full, held + slow]) as rpc:
                    results[plan].append(measure(rpc, arguments.prompt, arguments.tokens))
                    print(f"{plan}: {describe(rpc.status())}", flush=True)
    equal, automatic = results.values()
    print(f"{'tokens/s':12}{'--tp 2':>10}{'automatic':>10}{'ratio':>7}")
    for name in equal[0]:
        a, b = ([figures[name] for figures in rounds] for rounds in (equal, automatic))
        ratio = statistics.median(y / x for x, y in zip(a, b, strict=True))
        print(f"{name:12}{statistics.median(a):10.1f}{statistics.median(b):10.1f}{ratio:7.2f}")


if __name__ == "__main__":
    main()
