"""The soak's faults: the order that they come in, and how each is inflicted and seen to work."""

import collections
import itertools
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import grpc

from tests.e2e.faults.model import requests
from tests.e2e.faults.oracle import ABORTED_BY_UPDATE, NO_ROOM, NOT_READY, NOT_REPLAYED
from tests.e2e.faults.site import FAULTS, NEVER, members, ranked
from tests.support.processes import eventually

RANKS, TIMEOUT_S = 3, 1
FLAGS = ["--tp", "2,1", "--kv-cache-memory-bytes", "1MiB", "--max-num-batched-tokens", 64]
FLAGS += ["--recovery-timeout", NEVER]
# One rank has room for 896 tokens, and two for twice that. The first of these requests outgrows
# one rank in mid-answer, and the second has too long a prompt.
LONG_REQUESTS = [requests(884, 24)[2], requests(910, 4)[3]]
LONG_TOKENS, PAGE_TOKENS = 917, 16

WORKER_FAULTS = [*(kind.__name__ for kind in FAULTS), "Drain", "KillTwo"]
# Each has variants, and another fault can strike in the middle of it.
SCENARIOS = {
    "Flap": ["one name", "fresh names"],
    "Shrink": ["cut", "cut", "kill"],
    "Update": ["finish", "finish", "abort"],
    "Overwrite": ["update", "put back", "race"],
}


class Deal(NamedTuple):
    kind: str
    variant: str = ""
    meanwhile: "Deal | None" = None
    attempts: int = 1  # It is repeated if it does not take effect.


# Every loss lengthens the probation of new workers, and this order waits least for them.
OPENING = [
    Deal("Flap", "one name", attempts=3),
    Deal("Shrink", "cut", attempts=3),
    Deal("Update", "finish", Deal("Kill"), attempts=3),
    Deal("Overwrite", "update", attempts=3),
]


def deals(generator, faults):
    """The opening, then all kinds in random orders, until there have been so many faults."""

    def draw(kind, overlap):
        if kind not in SCENARIOS:
            return Deal(kind)
        others = WORKER_FAULTS + (["Update"] * 4 if kind in ("Flap", "Shrink") else [])
        meanwhile = draw(generator.choice(others), 0) if generator.random() < overlap else None
        return Deal(kind, generator.choice(SCENARIOS[kind]), meanwhile)

    def shuffled():
        kinds = [*WORKER_FAULTS, *SCENARIOS, "Update"]
        while True:
            yield from (draw(kind, 0.7) for kind in generator.sample(kinds, len(kinds)))

    for deal in itertools.chain(OPENING, shuffled()):
        if faults <= 0:
            return
        faults -= 2 if deal.meanwhile else 1
        yield deal


def has_room(cluster):
    """For the long requests, in a ready cluster."""
    return cluster["scheduler"]["pages"] * PAGE_TOKENS >= LONG_TOKENS


class Dealer:
    """Never ends or freezes `spared`. `short` and `long` are the traffic of each length."""

    def __init__(self, site, spared, checkpoints, oracle, short, long, generator):
        self.dealt = collections.Counter()
        # For a worker fault, that its victim had a rank.
        self.effects = collections.Counter()
        self._site = site
        self._spared = spared
        self._checkpoints = checkpoints
        self._oracle = oracle
        self._short = short
        self._long = long
        self._random = generator
        self._context = self._advertised_context()

    def deal(self, deal):
        """Returns once the fault has ended. The cluster may still be recovering."""
        if deal is None:
            return
        scenarios = {
            "Flap": self._flap,
            "Shrink": self._shrink,
            "Update": self._update,
            "Overwrite": self._overwrite,
        }
        for _ in range(deal.attempts):
            self.dealt[deal.kind] += 1
            if scenarios.get(deal.kind, self._hit_worker)(deal):
                self.effects[deal.kind] += 1
                return

    def await_answers(self):
        """For all short requests, which fit whatever is left."""
        self._short.await_answers()
        self._long.check()
        assert self._advertised_context() == self._context, "clients see another context length"

    def await_room(self):
        """Waits until the long requests have been answered too, and returns the cluster's state."""
        with self._short.resting():
            self._site.await_ready(None, has_room)
        self._long.await_answers()
        self.await_answers()
        return self._site.await_ready(None, has_room)

    def _advertised_context(self):
        return self._site.web.get("/v1/models").json()["data"][0]["max_model_len"]

    def _victims(self, cluster):
        """In a random order, but with those that have a rank first."""
        workers = [worker for worker in self._site.alive if worker is not self._spared]
        self._random.shuffle(workers)
        return sorted(workers, key=lambda worker: worker.pid not in ranked(cluster))

    def _isolate(self, workers):
        """Cuts them from all other workers, which the coordinator does not hold against them."""
        rest = self._site.alive
        for worker in workers:
            rest.remove(worker)
            self._site.network.cut(worker.node, [other.node for other in rest])

    def _hit_worker(self, deal):
        site = self._site
        cluster = site.cluster()
        victims = self._victims(cluster)
        if self._random.random() < 0.25:
            victims.reverse()
        victim, neighbour, *_ = victims
        if deal.kind == "Drain":
            site.replace(victim, signal.SIGTERM)
        elif deal.kind == "KillTwo":
            victim.popen.kill()
            time.sleep(self._random.uniform(0, 0.3))
            site.replace(neighbour)
            site.replace(victim)
        else:
            fault = FAULTS[WORKER_FAULTS.index(deal.kind)](site, victim, neighbour)
            # Some end before they are noticed, and some while they are being dealt with.
            time.sleep(self._random.uniform(0, 2.5 * TIMEOUT_S))
            fault.end()
        return victim.pid in ranked(cluster)

    def _flap(self, deal):
        """A worker dies soon after each time that it gets a rank, until it is kept waiting."""
        site = self._site
        cluster = self.await_room()
        flapper = self._victims(cluster)[0]
        # Or a spare would take its rank for good.
        self._isolate([worker for worker in site.alive if worker.pid not in ranked(cluster)])
        name = f"flapper-{flapper.pid}" if deal.variant == "one name" else None

        def is_judged(cluster):
            why = members(cluster).get(flapper.pid, {}).get("why_spare") or ""
            return flapper.pid in ranked(cluster) or "repeatedly" in why

        for deaths in range(1, 9):
            flapper.popen.kill()
            flapper.wait()
            flapper = site.add_worker(flapper.node, name)
            damped = flapper.pid not in ranked(site.await_cluster(is_judged, "a verdict"))
            if damped and deaths > 1:
                break
            time.sleep(self._random.uniform(0, 0.5))
        self.await_answers()
        self.deal(deal.meanwhile)
        site.network.heal()
        return damped

    def _shrink(self, deal):
        """Leaves one rank, until the long requests are held while the short ones are answered."""
        site = self._site
        victims = self._victims(self.await_room())
        if deal.variant == "cut":
            self._isolate(victims)
        else:
            for victim in victims:
                victim.popen.kill()
        site.await_ready(1)
        self.await_answers()

        def are_held(cluster):
            self._long.check()
            return not has_room(cluster) and cluster["recovery"]["held"] == len(LONG_REQUESTS)

        site.await_ready(1, are_held)
        if deal.variant == "kill":
            for victim in victims:
                site.replace(victim)
        self.deal(deal.meanwhile)
        site.network.heal()
        return True

    def _update(self, deal):
        """From the folder that is not served."""
        checkpoints = self._checkpoints
        checkpoints.save(checkpoints.next_weights, checkpoints.other)
        with ThreadPoolExecutor() as pool:
            update = pool.submit(self._switch_to, checkpoints.other, deal.variant == "abort")
            time.sleep(self._random.uniform(0, 0.3))
            self.deal(deal.meanwhile)
            version = update.result()
        self._await(lambda: self._oracle.answers[version], f"an answer of {version}")
        return True

    def _overwrite(self, deal):
        """Saves over the served folder, and then kills a rank. The variant is the cure."""
        site, checkpoints = self._site, self._checkpoints
        epoch = self.await_room()["epoch"]

        def has_broken():
            cluster = site.cluster()
            return (cluster["state"], cluster["epoch"]) != ("ready", epoch)

        allowing = self._oracle.allowing(NOT_REPLAYED, NOT_READY)
        with allowing as window, ThreadPoolExecutor() as pool:
            checkpoints.save(checkpoints.next_weights, checkpoints.served)
            # A busy machine can cause a loss of its own.
            self._short.await_answers(unless=has_broken)
            assert not window.seen or has_broken(), "overwriting alone has failed a request"
            self.deal(deal.meanwhile)

            if deal.variant == "race":
                update = pool.submit(self._switch_to, checkpoints.served)
                time.sleep(self._random.uniform(0, 0.1))
            victim = self._victims(site.cluster())[0]
            site.replace(victim)

            def has_coped():
                cluster = site.cluster()
                return cluster["state"] == "ready" and victim.pid not in members(cluster)

            self._await(lambda: window.seen or has_coped(), "requests to fail, or to go on")
            if deal.variant == "race":
                update.result()
            elif deal.variant == "update":
                self._switch_to(checkpoints.served)
            else:
                checkpoints.save(checkpoints.served_weights, checkpoints.served)
            self._await(has_coped, "the weights to be loaded again")
        self.await_answers()
        return NOT_REPLAYED in window.seen

    def _switch_to(self, folder, abort=False):
        """Updates to the next weights, which `folder` holds. Returns their version."""
        site, oracle = self._site, self._oracle
        weights = self._checkpoints.next_weights
        with oracle.allowing(NO_ROOM, *([ABORTED_BY_UPDATE] if abort else [])):
            for attempts_left in [2, 1, 0]:
                version, epoch = oracle.announce(weights), site.cluster()["epoch"]
                request = {"path": str(folder), "version": version, "abort_running": abort}
                try:
                    site.rpc.start("Admin/UpdateWeights", request)
                    break
                except grpc.RpcError:
                    # It may give up after five loads that have each lost a worker.
                    if not attempts_left or site.cluster()["epoch"] < epoch + 5:
                        raise
                    oracle.withdraw(version)
        oracle.confirm(version)
        self._checkpoints.on_update(weights, folder)
        return version

    def _await(self, condition, what):
        def probe():
            self._short.check()
            self._long.check()
            return condition()

        eventually(probe, what)
