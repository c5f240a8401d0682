"""One secret closes every role, and keys learn nothing of each other."""

import grpc
import psutil
import pytest

from tests.support.http_client import web_client
from tests.support.processes import Process, Server, eventually, run
from tests.support.rpc import Rpc


def bearer(secret):
    return {"Authorization": f"Bearer {secret}"} if secret else {}


def admitted_to(server, secret=None):
    """The calls that are not refused for their credential."""
    with web_client(server) as web, Rpc(server.grpc_address, secret) as rpc:
        web.headers.update(bearer(secret))
        replies = {
            "models": web.get("/v1/models"),
            "cluster": web.get("/v1/cluster"),
            "update": web.post("/update_weights_from_disk", json={}),
            "metrics": web.get("/metrics"),
        }
        calls = {name for name, reply in replies.items() if reply.status_code != 401}
        for method in ["Inference/GetModelInfo", "Admin/GetStatus"]:
            try:
                rpc.start(method, {})
                calls.add(method)
            except grpc.RpcError as error:
                if error.code() != grpc.StatusCode.UNAUTHENTICATED:
                    raise
    return calls


CLIENT = {"metrics", "models", "cluster", "Inference/GetModelInfo"}
OPERATOR = {"update", "Admin/GetStatus"}


@pytest.mark.parametrize("name", ["API_KEY", "ADMIN_KEY", "CLUSTER_TOKEN"])
def test_one_secret_closes_every_role(dummy, name):
    env = {f"ANYSHARD_{name}": "sesame"}
    with Server(*dummy, env=env) as server:
        reach = ["--coordinator", server.ready().grpc_address]
        assert admitted_to(server) == admitted_to(server, "wrong") == {"metrics"}
        server.await_log("a gRPC client at 127.0.0.1 is refused: .*API key")
        with web_client(server) as web:  # Twice three routes and one call of Inference.
            assert 'reason="unauthorized"} 8\n' in web.get("/metrics").text
        assert admitted_to(server, "sesame") == CLIENT | OPERATOR
        assert "ANYSHARD_CLUSTER_TOKEN" in run("worker", *reach, status=1).stderr
        if name != "CLUSTER_TOKEN":
            run("worker", *reach, "--cluster-token", "sesame", status=1)
        assert "ANYSHARD_ADMIN_KEY" in run("drain", *reach, 1, status=1).stderr
        assert "ready" in run("status", *reach, env=env).stdout


def test_clients_alone_can_be_let_in(dummy):
    with Server(*dummy, "--cluster-token", "t", "--allow-unauthenticated-clients") as server:
        assert admitted_to(server) == CLIENT


def test_flags_that_cannot_work_together():
    for flags, words in [
        (["serve", "--api-key", "k", "--allow-unauthenticated-clients"], "does not go with"),
        (["coordinator", "--workers", 1, "--api-key", "k"], "ANYSHARD_CLUSTER_TOKEN"),
        (["coordinator", "--workers", 1, "--admin-key", "k"], "ANYSHARD_CLUSTER_TOKEN"),
    ]:
        assert words in run(*flags, "absent", status=2).stderr


def test_a_single_command_admits_only_its_own_workers(dummy):
    with Process("bench", *dummy, "--prefill", 1, "--decode", 8000, "--batch", 16) as command:

        def own_address():
            lines = [child.cmdline() for child in psutil.Process(command.pid).children()]
            return [line[line.index("--coordinator") + 1] for line in lines if "worker" in line]

        [address] = eventually(own_address)
        for stranger in ["status", "worker"]:
            assert "cluster token" in run(stranger, "--coordinator", address, status=1).stderr


def test_keys_share_no_prefixes(dummy):
    prompt = list(range(40))
    with Server(*dummy, "--api-key", "a", "--api-key", "b") as server:

        def over_http(key, salt=""):
            body = {"prompt": prompt, "max_tokens": 1, "cache_salt": salt}
            with web_client(server) as web:
                usage = web.post("/v1/completions", json=body, headers=bearer(key)).json()["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        def over_grpc(key, salt=""):
            with Rpc(server.grpc_address, key) as rpc:
                ids = {"token_ids": {"ids": prompt}}
                [reply] = rpc.generate(prompt=ids, max_tokens=1, cache_salt=salt)
            return reply["usage"]["cached_tokens"]

        server.ready()
        assert [over_http("a"), over_http("b"), over_http("a"), over_grpc("b")] == [0, 0, 32, 32]
        assert [over_grpc("a", "s"), over_grpc("b", "s"), over_http("a", "s")] == [0, 0, 32]
