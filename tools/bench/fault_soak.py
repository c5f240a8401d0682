"""Inflicts random faults on a tiny model's cluster while 16 streams run, in network namespaces.

Exits with 1 if a request fails or differs in one bit from an undisturbed run, if a page stays in
use, or if memory, descriptors or threads pile up in the coordinator or in the one worker that is
spared. Needs iproute2 and nftables.

    python -m tools.bench.fault_soak --work-dir FOLDER
"""

import argparse
import collections
import random
import signal
import time
from pathlib import Path
from typing import Any, NamedTuple

from tests.e2e.faults.model import requests, write_model
from tests.e2e.faults.site import FAULTS, Site, members
from tests.e2e.faults.traffic import Traffic, undisturbed
from tools.bench.soak import resident_mib

STREAMS, WORKERS, TIMEOUT_S, REPORTS = 16, 4, 1, 10
FLAGS = ["--tp", "2,1", "--kv-cache-memory-bytes", "2MiB", "--max-num-batched-tokens", "64"]


class Usage(NamedTuple):
    mib: float
    descriptors: int
    threads: int

    def __str__(self) -> str:
        return f"{self.mib:8.1f} {self.descriptors:5} {self.threads:7}"


# A worker has more of each with a rank than as a spare, and gRPC's threads come and go.
SLACK = Usage(mib=12, descriptors=16, threads=12)


def usage(pid: int) -> Usage:
    descriptors, threads = (len(list(Path(f"/proc/{pid}/{x}").iterdir())) for x in ["fd", "task"])
    return Usage(resident_mib(pid), descriptors, threads)


def check_flat(name: str, samples: list[Usage]) -> None:
    """The usual level of the last third, against the peak of the first."""
    third = max(1, len(samples) // 3)
    for index, field in enumerate(Usage._fields):
        early = max(sample[index] for sample in samples[:third])
        late = sorted(sample[index] for sample in samples[-third:])[third // 2]
        if late > early + SLACK[index]:
            raise SystemExit(f"the {name}'s {field} grew from {early} to {late}")


def inflict(site: Any, spared: Any, generator: random.Random) -> str:
    """Returns the name of the fault, once it has ended."""
    victim, neighbour = generator.sample([w for w in site.alive if w is not spared], 2)
    kinds = {kind.__name__: kind for kind in FAULTS}
    name: str = generator.choice([*kinds, "Drain", "KillTwo"])
    if name == "Drain":
        site.replace(victim, signal.SIGTERM)
    elif name == "KillTwo":
        victim.popen.kill()
        time.sleep(generator.uniform(0, 0.3))
        site.replace(neighbour)
        site.replace(victim)
    else:
        fault = kinds[name](site, victim, neighbour)
        # Some end before they are noticed, and some while they are being dealt with.
        time.sleep(generator.uniform(0, 2.5 * TIMEOUT_S))
        fault.end()
    return name


def soak(folder: Path, faults: int, seed: int) -> Any:
    """Returns the coordinator's counts of recoveries."""
    generator = random.Random(seed)
    model = write_model(folder)
    [work] = undisturbed(model, requests(20, 24, count=STREAMS))
    kinds: collections.Counter[str] = collections.Counter()
    with Site(model, *FLAGS, timeout=TIMEOUT_S) as site:
        spared, *_ = [site.add_worker() for _ in range(WORKERS)]
        site.await_ready()
        watched = {"coordinator": site.coordinator.pid, "spared worker": spared.pid}
        samples: dict[str, list[Usage]] = {name: [] for name in watched}
        print("faults answers epoch  coordinator: MiB files threads  worker: MiB files threads")
        with Traffic(site.rpc, work) as traffic:
            traffic.await_answers()
            for number in range(1, faults + 1):
                kinds[inflict(site, spared, generator)] += 1
                # Otherwise the next one strikes during the recovery from this one.
                report = number % max(1, faults // REPORTS) == 0
                if not report and generator.random() < 0.3:
                    continue
                everyone = {worker.pid for worker in site.alive}
                if len(everyone) != WORKERS:
                    raise SystemExit("a worker has ended by itself")
                site.await_ready(None, lambda c, pids=everyone: members(c).keys() == pids)
                traffic.await_answers()
                for name, pid in watched.items():
                    samples[name].append(usage(pid))
                if report:
                    epoch, (first, second) = site.cluster()["epoch"], samples.values()
                    line = f"{number:6} {sum(traffic.answers):7} {epoch:5}"
                    print(f"{line}{'':10}{first[-1]}{'':5}{second[-1]}", flush=True)
        site.await_nothing_left()
        recovery = site.cluster()["recovery"]
    print(dict(kinds), recovery, sep="\n")
    for name, series in samples.items():
        check_flat(name, series)
    return recovery


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    soak(arguments.work_dir.resolve() / "fault_soak", arguments.faults, arguments.seed)


if __name__ == "__main__":
    main()
