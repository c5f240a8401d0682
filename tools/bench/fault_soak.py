"""Inflicts random faults on a tiny model's cluster while 18 streams run, in network namespaces.

Workers die, freeze, drain, flap and lose their links, the context shrinks, the weights are updated,
and the served folder is overwritten. Exits with 1 if an answer differs in one bit from an
undisturbed run of the version that it names, if a request is starved, blamed, or fails without a
documented cause, if a kind of fault never takes effect, if a page stays in use, or if memory,
descriptors or threads pile up in the coordinator or in the one worker that is spared. Needs
iproute2 and nftables.

    python -m tools.bench.fault_soak --work-dir FOLDER
"""

import argparse
import random
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from tests.e2e.faults.checkpoints import Checkpoints
from tests.e2e.faults.dealer import FLAGS, LONG_REQUESTS, RANKS, SCENARIOS, TIMEOUT_S, Dealer, deals
from tests.e2e.faults.model import requests
from tests.e2e.faults.oracle import Oracle, VersionedTraffic
from tests.e2e.faults.site import Site, members
from tools.bench.soak import resident_mib

STREAMS, WORKERS, REPORTS = 16, 5, 10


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


def check_effects(effects: Mapping[str, int]) -> None:
    if missing := [kind for kind in SCENARIOS if not effects.get(kind)]:
        raise SystemExit(f"never dealt, or never took effect: {', '.join(missing)}")


def soak(folder: Path, faults: int, seed: int) -> Any:
    """Returns the coordinator's counts of recoveries."""
    generator = random.Random(seed)
    checkpoints = Checkpoints(folder)
    short_works, long_works = checkpoints.undisturbed(requests(20, 24, STREAMS), LONG_REQUESTS)
    flags = [*FLAGS, "--weights-root", checkpoints.root]
    with Site(checkpoints.model, *flags, timeout=TIMEOUT_S) as site:
        spared, *_ = [site.add_worker() for _ in range(WORKERS)]

        def everyone_is_in(cluster: Any) -> bool:
            return bool(members(cluster).keys() == {worker.pid for worker in site.alive})

        oracle = Oracle(site.await_ready(RANKS, everyone_is_in)["weight_version"])
        watched = {"coordinator": site.coordinator.pid, "spared worker": spared.pid}
        samples: dict[str, list[Usage]] = {name: [] for name in watched}
        print("faults answers epoch  coordinator: MiB files threads  worker: MiB files threads")
        with (
            VersionedTraffic(site.rpc, short_works, oracle) as short,
            VersionedTraffic(site.rpc, long_works, oracle, long=True) as long,
        ):
            dealer = Dealer(site, spared, checkpoints, oracle, short, long, generator)
            reports = 0
            for deal in deals(random.Random(seed), faults):
                dealer.deal(deal)
                number = dealer.dealt.total()
                report = number * REPORTS // faults > reports
                # Otherwise the next one strikes during the recovery from this one.
                if not report and generator.random() < 0.3:
                    continue
                if len(site.alive) != WORKERS:
                    raise SystemExit("a worker has ended by itself")
                site.await_ready(None, everyone_is_in)
                dealer.await_answers()
                for name, pid in watched.items():
                    samples[name].append(usage(pid))
                if report:
                    reports = number * REPORTS // faults
                    epoch, (first, second) = site.cluster()["epoch"], samples.values()
                    line = f"{number:6} {oracle.answers.total():7} {epoch:5}"
                    print(f"{line}{'':10}{first[-1]}{'':5}{second[-1]}", flush=True)
            dealer.await_room()
        site.await_nothing_left()
        recovery = site.cluster()["recovery"]
    print("dealt:", dict(dealer.dealt))
    print("took effect:", dict(dealer.effects))
    print(f"answers: {oracle.answers.total()}, of {len(oracle.answers)} versions")
    print("answers that need more than one rank's context:", sum(long.answers))
    print("failures with a documented cause:", dict(oracle.excused))
    print(recovery)
    check_effects(dealer.effects)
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
