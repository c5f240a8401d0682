"""Where workers' threads and memory go, on two real CPUs that hwloc is told are two NUMA nodes."""

import contextlib
import json
import os
import sys
from pathlib import Path

import pytest

from tests.support.processes import Server
from tests.support.rpc import Rpc

CPUS = sorted(os.sched_getaffinity(0))[:2]
TINY = {
    "model_type": "llama",
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "vocab_size": 256,
    "max_position_embeddings": 64,
}
# Runs its arguments as `numactl --localalloc` would.
LOCAL_POLICY = """
import ctypes, os, sys
ctypes.CDLL("libnuma.so.1").numa_set_localalloc()
os.execv(sys.argv[1], sys.argv[1:])
"""


def policy_of(task):
    return (task / "numa_maps").read_text().split()[1].split(":")[0]


def places_of(pid):
    """The distinct pairs of CPUs and memory policy among a process's threads."""
    places = set()
    for task in Path(f"/proc/{pid}/task").iterdir():
        with contextlib.suppress(ProcessLookupError, FileNotFoundError):  # It has ended.
            places.add((*sorted(os.sched_getaffinity(int(task.name))), policy_of(task)))
    return places


@pytest.fixture
def serve(tmp_path):
    own = Path("/proc/self")
    if len(CPUS) < 2 or not (own / "numa_maps").exists() or policy_of(own) != "default":
        pytest.skip("needs two CPUs, a kernel with NUMA, and no memory policy")
    (tmp_path / "config.json").write_text(json.dumps(TINY))
    machine = {
        "HWLOC_SYNTHETIC": f"pack:2 [numa(memory=1GB)] pu:1(indexes={CPUS[0]},{CPUS[1]})",
        "HWLOC_THISSYSTEM": "1",
    }

    def serve(ranks, *prefix):
        prefix = ["taskset", "--cpu-list", f"{CPUS[0]},{CPUS[1]}", *prefix]
        flags = ["--load-format", "dummy", "--device", "cpu", "--tp", ranks]
        with (
            Server(tmp_path, *flags, prefix=prefix, env=machine) as server,
            Rpc(server.ready().grpc_address) as rpc,
        ):
            workers = [worker["registration"] for worker in rpc.status()["workers"]]
            if any(worker["cpus"] < worker["cpu_set_size"] for worker in workers):
                pytest.skip("ranks are not bound under a CPU quota")
            assert os.sched_getaffinity(server.pid) == set(CPUS)
            return [places_of(w["pid"]) for w in sorted(workers, key=lambda w: w["name"])]

    return serve


def test_each_rank_stays_on_one_node(serve):
    first, second = ({(cpu, "default")} for cpu in CPUS)
    assert serve(3) == [first, first, second]


def test_one_rank_interleaves_its_memory(serve):
    [places] = serve(1)
    assert {place[:-1] for place in places} == {tuple(CPUS)}
    assert {place[-1] for place in places} == {"interleave"}


def test_a_memory_policy_turns_placement_off(serve):
    assert serve(2, sys.executable, "-c", LOCAL_POLICY) == [{(*CPUS, "local")}] * 2
