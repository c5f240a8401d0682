"""A loss leaves less room for the KV cache, and changes no answer."""

from concurrent.futures import ThreadPoolExecutor

from tests.coordinator.weights.running import RECIPE, Running, fails
from tests.e2e.checkpoints import write_checkpoint
from tests.e2e.clients import is_ready, sample
from tests.support.processes import PATIENCE_S, Process, eventually

# Each of two ranks has one of the two KV heads.
FLAGS = ["--tp", 2, "--kv-cache-memory-bytes", "64KiB"]


def tokens(count):
    return {"token_ids": {"ids": [index % 200 for index in range(count)]}}


def context(running):
    return running.rpc.status()["capacity"]["context_tokens"]


def join(running):
    return Process("worker", "--coordinator", running.server.grpc_address)


def test_requests_that_need_the_whole_context_wait_for_it(tmp_path):
    model = write_checkpoint(RECIPE, tmp_path)
    with Running(model, *FLAGS, command="coordinator") as running, ThreadPoolExecutor() as pool:
        running.enter_context(join(running))
        with join(running):
            running.server.ready()
            whole = context(running)
            requests = [
                {"prompt": tokens(whole - 20)},
                {"prompt": tokens(2 * whole), "truncate_prompt_tokens": -1},
                {"max_tokens": None},
            ]
            expected = [sample(running.rpc, **request) for request in requests]
        eventually(lambda: is_ready(running.rpc.status(), 1))
        assert context(running) < whole - 20
        assert running.web.get("/v1/models").json()["data"][0]["max_model_len"] == whole

        answers = [pool.submit(sample, running.rpc, **request) for request in requests]
        eventually(lambda: running.rpc.status()["recovery"]["held"] == len(requests))
        running.enter_context(join(running))
        assert [answer.result(PATIENCE_S) for answer in answers] == expected


def test_they_are_unavailable_and_not_invalid_if_it_does_not_come_back(tmp_path):
    model = write_checkpoint(RECIPE, tmp_path)
    with Running(model, *FLAGS, "--recovery-timeout", 1, command="coordinator") as running:
        running.enter_context(join(running))
        with join(running):
            running.server.ready()
            whole = context(running)
        eventually(lambda: is_ready(running.rpc.status(), 1))
        with fails("UNAVAILABLE", "have room for a context of"):
            sample(running.rpc, prompt=tokens(whole - 20))
        with fails("INVALID_ARGUMENT", f"maximum context length is {whole}"):
            sample(running.rpc, prompt=tokens(whole))
