"""Two machines made of namespaces, each with a core of its own, and links to put between them.

The coordinator's machine is the bridge. Only the second machine's link to it is shaped, in both
directions, so a message between the two workers is delayed once.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tests.e2e.namespaces import Network
from tests.support.processes import eventually

PROBE = [sys.executable, "-IS", str(Path(__file__).with_name("scaling_probe.py"))]


@dataclass(frozen=True)
class Link:
    name: str
    round_trip_s: float
    bytes_per_s: float
    source: str  # What made it.


class Pair(contextlib.ExitStack):
    def __init__(self, network: Any) -> None:
        super().__init__()
        cpus = sorted(os.sched_getaffinity(0))
        self.hub = network.hub
        self.nodes = [network.add_node(), network.add_node()]
        self.prefixes = [
            [*node.prefix, "taskset", "--cpu-list", str(cpu)]
            for node, cpu in zip(self.nodes, cpus, strict=False)
        ]

    def shape(self, qdisc: str) -> bool:
        """Whether the kernel has that queueing discipline."""
        far = self.nodes[1]
        try:
            far.shell(f"tc qdisc add dev {far.interface} root {qdisc}")
        except AssertionError:
            return False
        self.hub.shell(f"tc qdisc add dev {far.name} root {qdisc}")
        return True

    def start_on_hub(self, *command: str) -> None:
        """Runs it until the pair is closed. Its input stays open, or VDE's tools would exit."""
        process = subprocess.Popen(
            [*self.hub.prefix, *command], stdin=subprocess.PIPE, stdout=subprocess.DEVNULL
        )
        self.enter_context(process)
        self.callback(process.kill)

    def measure(self, name: str, source: str) -> Link:
        near, far = self.prefixes
        address = self.nodes[1].address
        command = [*far, *PROBE, "answer", address]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as other_end:
            assert other_end.stdout is not None
            port = other_end.stdout.readline().strip()
            figures = subprocess.check_output([*near, *PROBE, "probe", address, port]).split()
        return Link(name, float(figures[0]), float(figures[1]), source)


def leave_unshaped(pair: Pair) -> str:
    return "veth"


def limit_rate(pair: Pair) -> str:
    if not pair.shape("tbf rate 1gbit burst 32kb limit 8mb"):
        raise SystemExit("this kernel cannot limit a link's rate: load the module sch_tbf")
    return "tbf, bursts of 32 KiB"


def delay(pair: Pair) -> str:
    if pair.shape("netem delay 1ms limit 100000"):
        return "netem"
    if not (shutil.which("vde_switch") and shutil.which("wirefilter")):
        raise SystemExit("this kernel lacks netem: install vde-switch and vde-wirefilter")
    # The far machine's link moves to a bridge of its own, from which taps lead to the hub's.
    pair.hub.shell(
        "ip link add name br1 type bridge; ip link set br1 up;"
        "ip tuntap add dev far mode tap; ip link set dev far master br1 up;"
        "ip tuntap add dev near mode tap; ip link set dev near master br0 up;"
        f"ip link set dev {pair.nodes[1].name} master br1;"
        "ip link set dev far txqueuelen 10000; ip link set dev near txqueuelen 10000"
    )
    switch = Path(pair.enter_context(tempfile.TemporaryDirectory())) / "switch"
    pair.start_on_hub("vde_switch", "--hub", "--tap", "far", "--sock", str(switch))
    eventually((switch / "ctl").exists, "vde_switch")
    pair.start_on_hub("wirefilter", "-v", f"{switch}:tap://near", "-d", "1")
    eventually(lambda: "LOWER_UP" in pair.hub.shell("ip link show dev near"), "wirefilter")
    return "wirefilter, on the workers' cores"


SHAPERS: dict[str, Callable[[Pair], str]] = {
    "Unshaped": leave_unshaped,
    "1 ms": delay,
    "1 Gbit/s": limit_rate,
}


def linked_pair(stack: contextlib.ExitStack, name: str) -> tuple[Pair, Link]:
    """A pair that lasts as long as `stack`, and the measured link of that name between them."""
    if len(os.sched_getaffinity(0)) < 2:
        raise SystemExit("this needs two cores")
    pair = stack.enter_context(Pair(stack.enter_context(Network())))
    return pair, pair.measure(name, SHAPERS[name](pair))
