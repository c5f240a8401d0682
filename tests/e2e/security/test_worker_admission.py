"""Which workers a coordinator admits, which it is trusted by, and what the others are told."""

import json
import os
import re
import signal

import grpc
import pytest

from tests.e2e.namespaces import Network
from tests.support.processes import ANYSHARD, PATIENCE_S, Process, Server, eventually, run
from tests.support.rpc import Rpc

TOKEN = {"ANYSHARD_CLUSTER_TOKEN": "made up for this test"}


def coordinator(dummy, *flags, **options):
    return Server(*dummy, "--workers", 1, *flags, command="coordinator", **options)


def refusal(server, *flags, env=None):
    """The last words of a worker that gives up."""
    result = run("worker", "--coordinator", server.grpc_address, *flags, status=1, env=env)
    return result.stderr.splitlines()[-1]


def workers(server, *flags):
    status = run("status", "--coordinator", server.grpc_address, "--json", *flags, env=TOKEN)
    return json.loads(status.stdout)["workers"]


@pytest.fixture(scope="module")
def guarded(dummy, ours):
    """It takes a token or a certificate."""
    flags = [*ours.flags("coordinator"), "--tls-client-ca", ours.pem]
    with coordinator(dummy, *flags, env=TOKEN) as server:
        yield server


def test_wrong_credentials_are_refused_even_on_loopback(guarded, ours, theirs):
    for flags, reason in [
        ([], "no cluster token .*ANYSHARD_CLUSTER_TOKEN.* no certificate .*--tls-cert"),
        (["--cluster-token", "another"], "the cluster token is wrong"),
        (theirs.flags("worker"), "certificate is refused .*--tls-client-ca"),
        (ours.flags(ours.expired("worker")), "certificate has expired"),
        (ours.flags("coordinator"), "certificate purpose"),
    ]:
        assert re.search(reason, refusal(guarded, "--tls-ca", ours.pem, *flags))
    guarded.await_log("a worker at 127.0.0.1 is refused")


def test_a_workers_certificate_cannot_vouch_for_another(guarded, ours):
    ours.extend("""
        new -CA worker.pem -CAkey worker.key -subj /CN=child -keyout child.key -out child.pem
        cat worker.pem >> child.pem
    """)
    assert "certificate is refused" in refusal(guarded, "--tls-ca", ours.pem, *ours.flags("child"))


def test_a_worker_refuses_a_coordinator_that_it_cannot_trust(guarded, ours, theirs):
    for flags, reason in [
        ([], "uses TLS: add --tls"),
        (["--tls"], "not trusted by this machine .*--tls-ca"),
        (["--tls-ca", theirs.pem], f"not trusted by {theirs.pem}"),
        (
            ["--tls-ca", ours.pem, "--tls-server-name", "node9"],
            r"not for node9 \(it has node0, localhost, 127.0.0.1\).*--tls-server-name",
        ),
    ]:
        assert re.search(reason, refusal(guarded, *flags, env=TOKEN))


def test_a_worker_refuses_an_expired_coordinator(dummy, ours):
    with coordinator(dummy, *ours.flags(ours.expired("coordinator"))) as server:
        assert re.search("has expired.*renew it", refusal(server, "--tls-ca", ours.pem))
        server.await_log("expired on")


def test_a_worker_with_tls_refuses_a_coordinator_without(dummy, ours):
    with coordinator(dummy) as server:
        assert "does not use TLS" in refusal(server, "--tls-ca", ours.pem)
        assert workers(server) == []


def test_a_token_or_a_certificate_admits(guarded, ours):
    ours.extend("""
        new -CA ca.pem -CAkey ca.key -subj /CN=branch -keyout branch.key -out branch.pem
        new -CA branch.pem -CAkey branch.key -subj /CN=leaf -keyout leaf.key -out leaf.pem
        cat branch.pem >> leaf.pem
    """)
    trust = ["--tls-ca", ours.pem]
    worker = ["worker", "--coordinator", guarded.grpc_address, *trust]
    with (
        Process(*worker, "--tls-server-name", "node0", env=TOKEN) as by_token,
        Process(*worker, *ours.flags("worker")) as by_certificate,
        Process(*worker, *ours.flags("leaf")) as by_chain,
    ):
        guarded.ready()
        pids = {by_token.pid, by_certificate.pid, by_chain.pid}
        eventually(lambda: {one["pid"] for one in workers(guarded, *trust)} == pids)


def test_files_are_for_workers_alone(dummy):
    secrets = ["--admin-key", "admin", "--api-key", "user"]
    with coordinator(dummy, *secrets, env=TOKEN) as server, Rpc(server.grpc_address) as rpc:

        def code(secret):
            read = rpc.channel.unary_unary("/anyshard.v1.Files/Read")
            metadata = [("authorization", f"Bearer {secret}")]
            with pytest.raises(grpc.RpcError) as error:
                read(b"", metadata=metadata, timeout=PATIENCE_S)
            return error.value.code().name

        assert [code("admin"), code("user")] == 2 * ["UNAUTHENTICATED"]
        # Only an admitted caller learns that an empty request is no good.
        assert code(*TOKEN.values()) == "INVALID_ARGUMENT"


@pytest.mark.parametrize("allowed", [False, True])
def test_other_machines_join_without_a_credential_only_if_allowed(dummy, allowed):
    flags = ["--host", Network.HUB] + allowed * ["--allow-unauthenticated-workers"]
    with Network() as network, coordinator(dummy, *flags, prefix=network.hub.prefix) as server:
        node = network.add_node()
        with Process("worker", "--coordinator", server.grpc_address, prefix=node.prefix) as worker:
            if allowed:
                assert "whoever reaches the gRPC port" in server.ready().log
            else:
                assert worker.wait() == 1
                assert "--allow-unauthenticated-workers" in worker.log
        with Process("status", "--coordinator", server.grpc_address, prefix=node.prefix) as status:
            assert status.wait() == 1
            assert "the server has none" in status.log


@pytest.mark.parametrize("admits", [False, True])
def test_own_workers_face_the_network_only_if_others_can_come(dummy, ours, admits):
    # This certificate has none of the machine's addresses.
    ours.extend("signed -subj /CN=a -keyout a.key -out a.pem -addext subjectAltName=DNS:a.test")
    flags = ["--host", "0.0.0.0", "--tp", 2, *ours.flags("a"), "--worker-timeout", 3]
    with Network() as network:
        hub, node = network.hub, network.add_node()
        with Server(*dummy, *flags, prefix=hub.prefix, env=TOKEN if admits else {}) as server:
            address = server.ready().grpc_address.replace("0.0.0.0", Network.HUB)
            assert (f"{Network.HUB}:" in hub.shell("ss -ltnH")) == admits
            if not admits:
                return
            trust = ["--tls-ca", ours.pem, "--tls-server-name", "a.test"]
            local = address.replace(Network.HUB, "127.0.0.1")

            def cluster():
                flags = ["--coordinator", local, "--json", "--admin-key", *TOKEN.values()]
                return json.loads(hub.run(ANYSHARD, "status", *flags, *trust))

            def placed_hosts():
                now = cluster()
                ranked = [one for one in now["workers"] if one.get("rank") is not None]
                return now["state"] == "ready" and {one["host"] for one in ranked}

            # A frozen worker is not started again, so the remote one takes its place.
            own = cluster()["workers"][0]["pid"]
            with Process("worker", "--coordinator", address, *trust, prefix=node.prefix, env=TOKEN):
                os.kill(own, signal.SIGSTOP)
                eventually(lambda: placed_hosts() == {"hub", "node1"})


def test_allowing_all_does_not_go_with_a_credential():
    result = run("serve", "absent", "--allow-unauthenticated-workers", status=2, env=TOKEN)
    assert "does not go with a cluster token" in result.stderr
