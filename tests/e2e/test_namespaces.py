"""Clusters of several machines, and machines as containers have them."""

import contextlib
import re

import pytest

from tests.e2e.clients import ENDLESS, is_ready, sample, transports
from tests.e2e.namespaces import Machine, Network
from tests.support.processes import Process, Server, eventually
from tests.support.rpc import Rpc

TOKEN = {"ANYSHARD_CLUSTER_TOKEN": "made up for this test"}


class Site(contextlib.ExitStack):
    """A coordinator on the hub of a network, and workers on its nodes."""

    def __init__(self, model, *flags):
        super().__init__()
        self.network = self.enter_context(Network())
        hub = self.network.hub
        self.coordinator = self.enter_context(
            Server(
                model,
                "--host",
                "0.0.0.0",
                *flags,
                command="coordinator",
                prefix=hub.prefix,
                env=TOKEN,
            )
        )
        self.port = self.coordinator.grpc_address.split(":")[1]
        self.rpc = hub.rpc(f"127.0.0.1:{self.port}", *TOKEN.values())

    def add_worker(self, node, *flags, host=Network.HUB, env=TOKEN):
        arguments = ["worker", "--coordinator", f"{host}:{self.port}", *flags]
        return self.enter_context(Process(*arguments, prefix=node.prefix, env=env))


def transcript(rpc, **sampling):
    """The scores in a long generation. Their decimal form tells any two floats apart."""
    request = ENDLESS | {"max_tokens": 230, "logprobs": 5, "prompt_logprobs": 5}
    responses = rpc.generate(**request, sampling=sampling)
    scores = [s for part in responses for s in part["prompt_logprobs"] + part["logprobs"]]
    assert len(scores) == 39 + 230
    return scores


@contextlib.contextmanager
def one_rank(model, *flags):
    with Server(model, "--threads", 1, *flags) as server, Rpc(server.ready().grpc_address) as rpc:
        yield rpc


@pytest.fixture(scope="module")
def undisturbed(checkpoint):
    with one_rank(checkpoint) as rpc:
        return sample(rpc)


def test_a_prefill_overlaps_its_all_reduces_and_keeps_its_bits(checkpoint, tmp_path):
    prompt = {"token_ids": {"ids": [3 + i * i % 150 for i in range(200)]}}
    request = {"prompt": prompt, "max_tokens": 1, "sampling": {"temperature": 0}, "logprobs": 5}
    with Site(checkpoint, "--tp", 3) as site, one_rank(checkpoint) as alone:
        near, far = site.network.add_node(), site.network.add_node()
        site.add_worker(near)
        site.add_worker(near)
        site.add_worker(far, "--profile", tmp_path / "profile.json")
        site.coordinator.ready()
        [got, *_], [expected, *_] = site.rpc.generate(**request), alone.generate(**request)
        assert got["logprobs"] == expected["logprobs"] != []
        eventually(lambda: "StartAllReduce" in (tmp_path / "profile.json").read_text(), "overlap")


@pytest.mark.parametrize(
    ("layout", "workers_per_node", "mode"),
    [
        ("3", [1, 1, 1], "--dtype float32"),
        ("2,1", [1, 1, 1], "--dtype auto"),
        ("3", [2, 1], "--quantization int4"),
    ],
)
def test_same_bits_over_tcp(checkpoint, layout, workers_per_node, mode):
    with Site(checkpoint, "--tp", layout, *mode.split()) as site:
        for count in workers_per_node:
            node = site.network.add_node()
            for _ in range(count):
                site.add_worker(node)
        site.coordinator.ready()

        workers = site.rpc.status()["workers"]
        hosts = {str(worker["rank"]): worker["registration"]["host"] for worker in workers}
        assert len(set(hosts.values())) == len(workers_per_node)
        for worker in workers:
            assert worker["transports"]
            for peer, transport in worker["transports"].items():
                apart = hosts[peer] != worker["registration"]["host"]
                assert transport == ("tcp" if apart else "sysv")

        with one_rank(checkpoint, *mode.split()) as alone:
            for sampling in [{"temperature": 0}, {"temperature": 1, "seed": 7}]:
                assert transcript(site.rpc, **sampling) == transcript(alone, **sampling)


@pytest.mark.parametrize("token", ["", "another"], ids=["none", "wrong"])
def test_other_machines_need_the_cluster_token(checkpoint, token):
    with Site(checkpoint, "--workers", 1) as site:
        node = site.network.add_node()
        worker = site.add_worker(node, env={"ANYSHARD_CLUSTER_TOKEN": token})
        assert worker.wait() == 1
        assert "ANYSHARD_CLUSTER_TOKEN" in worker.log
        assert site.rpc.status()["workers"] == []
        with pytest.raises(AssertionError, match="UNAUTHENTICATED"):
            node.rpc(f"{Network.HUB}:{site.port}").status()


def test_pair_that_cannot_connect_is_named_until_it_can(checkpoint, undisturbed):
    with Site(checkpoint, "--tp", 3) as site:
        first, _, third = nodes = [site.network.add_node() for _ in range(3)]
        pairs = [(first, third), (third, first)]
        for node, other in pairs:
            node.shell(f"ip route add unreachable {other.address}")
        workers = [site.add_worker(node) for node in nodes]

        blame = r"on node1,[^;]*cannot reach[^;]*on node3,|on node3,[^;]*cannot reach[^;]*on node1,"
        site.coordinator.await_log(blame)
        site.coordinator.ready()
        status = site.rpc.status()
        assert len(status["workers"]) == 3
        whys = {w["registration"]["host"]: w["why_spare"] for w in status["workers"]}
        assert re.search("cannot reach.* \\(.*node3,", whys["node1"]) or re.search(
            "cannot reach.* \\(.*node1,", whys["node3"]
        )
        assert sample(site.rpc) == undisturbed

        for node, other in pairs:
            node.shell(f"ip route del unreachable {other.address}")
        # A new process is tried at once, and an old one only after half a minute.
        workers[2].popen.kill()
        site.add_worker(third)
        eventually(lambda: is_ready(site.rpc.status(), ranks=3))
        assert sample(site.rpc) == undisturbed


def test_interface_flag_moves_the_data_plane(checkpoint, undisturbed):
    """The nodes reach the coordinator on eth0, and each other only on a cable of their own."""
    with Site(checkpoint, "--tp", 2) as site:
        first, second = nodes = [site.network.add_node() for _ in range(2)]
        first.shell(f"ip link add name fast0 type veth peer name fast0 netns {second.pid}")
        site.network.cut(first, [second])
        for number, node in enumerate(nodes, 1):
            node.shell(f"ip address add 10.78.0.{number}/24 dev fast0; ip link set fast0 up")
        for node in nodes:
            # The kernel takes up to a second to notice the carrier, and UCX skips it until then.
            node.shell("until ip link show fast0 | grep -q 'state UP'; do sleep 0.1; done")
            site.add_worker(node, "--interface", "fast0")
        eventually(lambda: is_ready(site.rpc.status(), ranks=2))
        assert sample(site.rpc) == undisturbed


def test_worker_starts_before_the_coordinators_name_resolves(checkpoint, undisturbed, tmp_path):
    hosts, resolver = tmp_path / "hosts", tmp_path / "resolv.conf"
    hosts.write_text("127.0.0.1 localhost node1\n")
    resolver.write_text("nameserver 127.0.0.1\n")  # The node's own loopback, where none listens.
    with Site(checkpoint, "--tp", 2) as site:
        node = site.network.add_node()
        node.run("mount", "--bind", hosts, "/etc/hosts")
        node.run("mount", "--bind", resolver, "/etc/resolv.conf")
        site.add_worker(site.network.add_node())
        early = site.add_worker(node, host="coordinator.test")
        early.await_log("waiting for the coordinator at coordinator.test")

        with hosts.open("a") as file:
            file.write(f"{Network.HUB} coordinator.test\n")
        site.coordinator.ready()
        assert sample(site.rpc) == undisturbed


def test_machine_whose_cable_is_pulled_is_lost_and_comes_back(checkpoint, undisturbed):
    with Site(checkpoint, "--tp", 2, "--worker-timeout", 3) as site:
        for _ in range(2):
            site.add_worker(site.network.add_node())
        site.coordinator.ready()
        site.network.hub.shell("ip link set node2 nomaster")
        assert sample(site.rpc) == undisturbed
        site.coordinator.await_log(r"node2, pid \d+\) is gone")
        site.network.hub.shell("ip link set node2 master br0")
        eventually(lambda: is_ready(site.rpc.status(), ranks=2))
        assert sample(site.rpc) == undisturbed


@pytest.mark.parametrize(
    "script",
    [
        "mount -t tmpfs -o size=64m tmpfs /dev/shm",
        "mount -t tmpfs -o size=4k tmpfs /dev/shm; head -c 4096 /dev/zero >/dev/shm/all",
        "mount -t tmpfs -o ro tmpfs /dev/shm",
    ],
    ids=["small", "full", "read-only"],
)
def test_shared_memory_needs_no_room_in_dev_shm(checkpoint, undisturbed, script):
    with Machine("container") as machine:
        machine.shell(script)
        with Server(checkpoint, "--tp", 3, prefix=machine.prefix) as server:
            rpc = machine.rpc(server.ready().grpc_address)
            assert transports(rpc.status()) == {"sysv"}
            assert sample(rpc) == undisturbed
