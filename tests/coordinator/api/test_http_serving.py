"""Starting, load, and clients or workers that go away."""

import json
import os
import re
import resource
import shutil
import signal
import subprocess
from types import SimpleNamespace

import openai
import pytest

from tests.e2e.namespaces import Machine
from tests.support.http_client import (
    connect,
    events,
    openai_client,
    post_bytes,
    read_to_end,
    web_client,
)
from tests.support.processes import ANYSHARD, PATIENCE_S, Process, Server, eventually, run

OWN_NETWORK = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
LONG = {"prompt": "a", "max_tokens": 32000, "ignore_eos": True}


def load(web):
    scheduler = web.get("/v1/cluster").json()["scheduler"]
    return scheduler["running"], scheduler["waiting"], scheduler["pages_in_use"]


def generated_tokens(web):
    lines = web.get("/metrics").text.splitlines()
    [line] = [line for line in lines if line.startswith("anyshard_generation_tokens_total")]
    return float(line.split()[-1])


def run_curl_line(server, prefix=(), **env):
    if not shutil.which("curl"):
        pytest.skip("curl is not installed")
    line = server.await_log(r"try: (curl .*)\n")[1]
    command = [*prefix, "sh", "-c", line]
    env["PATH"] = os.environ["PATH"]  # And no proxy.
    result = subprocess.run(command, capture_output=True, check=True, timeout=PATIENCE_S, env=env)
    return json.loads(result.stdout)


@pytest.mark.parametrize(
    ("arguments", "ranks"),
    [
        ("--model M --tensor-parallel-size 3", 3),
        ("serve M --model-impl transformers --tensor-parallel-size 8", 8),
        ("--model M --tensor-parallel-size 2 --max-model-len 32768 --enforce-eager", 2),
        (
            "--model-path M --host 0.0.0.0 --port 30012 --trust-remote-code "
            "--attention-backend fa3 --mem-fraction-static 0.9 --tp-size 2",
            2,
        ),
    ],
)
def test_command_lines_of_vllm_and_sglang(scripted_model, arguments, ranks):
    if subprocess.run([*OWN_NETWORK, "true"], capture_output=True).returncode != 0:
        pytest.skip("fixed ports need a network namespace, and unshare and ip cannot make one")
    words = [scripted_model if word == "M" else word for word in arguments.split()]
    with Process(*words, prefix=OWN_NETWORK) as server:
        address = "0.0.0.0:30012" if "--host" in words else "127.0.0.1:8000"
        server.await_log(f"HTTP on http://{address}\n")
        inside = ["nsenter", "-t", str(server.pid), "-U", "-n", "--preserve-credentials"]
        assert "cities" in run_curl_line(server, inside)["choices"][0]["message"]["content"]
        status = [
            *inside,
            "curl",
            "--noproxy",
            "*",
            f"127.0.0.1:{address.split(':')[1]}/v1/cluster",
        ]
        workers = json.loads(subprocess.check_output(status, timeout=PATIENCE_S))["workers"]
        assert sorted(worker["rank"] for worker in workers) == list(range(ranks))


@pytest.mark.parametrize("lacking", ["chat_template.jinja", "tokenizer.json"])
def test_the_curl_line_suits_the_model_and_is_quoted(scripted_model, tmp_path, lacking):
    model = tmp_path / 'it\'s "$(echo a)" \\ `model`'
    shutil.copytree(scripted_model, model, ignore=shutil.ignore_patterns(lacking))
    with Server(model, "--api-key", "hidden-key", "--threads", 1) as server:
        reply = run_curl_line(server, ANYSHARD_API_KEY="hidden-key")
        assert (reply["object"], reply["model"]) == ("text_completion", str(model))
        assert "hidden-key" not in server.log


@pytest.mark.parametrize("lacking", ["127.0.0.1/8", "::1/128"])
def test_every_address_on_a_machine_with_one_loopback_address(scripted_model, lacking):
    with Machine("alone") as machine:
        if "::1" not in machine.shell("ip address show lo"):
            pytest.skip("this kernel has no IPv6")
        machine.shell(f"ip address del {lacking} dev lo")
        flags = [scripted_model, "--tp", 2, "--threads", 1]
        with Server(*flags, "--host", "::", prefix=machine.prefix) as server:
            assert run_curl_line(server, machine.prefix)["choices"]
        assert "cities" in machine.run(ANYSHARD, "generate", "--prompt", "a", *map(str, flags))


def test_a_port_in_use(scripted_model, scripted_server):
    port = scripted_server.url.rsplit(":", 1)[1]
    result = run("serve", scripted_model, "--port", port, "--grpc-port", 0, status=1)
    assert f"port {port}" in result.stderr
    assert "choose another --port" in result.stderr


def test_health_follows_the_workers(scripted_model):
    flags = ["--workers", 1, "--threads", 1, "--recovery-timeout", 0]
    with (
        Server(scripted_model, *flags, command="coordinator") as server,
        web_client(server) as web,
        openai_client(server) as client,
    ):
        for response in [web.get("/health"), web.post("/v1/completions", json=LONG)]:
            assert (response.status_code, response.headers["retry-after"]) == (503, "2")
        assert re.search(r'reason="unavailable"} 1\n', web.get("/metrics").text)  # Not the probe.
        assert web.get("/v1/cluster").json()["state"] == "waiting"
        assert web.get("/v1/models").json()["data"][0]["max_model_len"] is None

        with Process("worker", "--coordinator", server.grpc_address) as worker:
            eventually(lambda: web.get("/health").status_code == 200)
            server.await_log("try: curl")
            cluster = web.get("/v1/cluster").json()
            assert cluster["state"] == "ready"
            assert [(w["pid"], w["rank"], w["stage"]) for w in cluster["workers"]] == [
                (worker.pid, 0, 0)
            ]
            stream = client.completions.create(model="", prompt="a", stream=True, extra_body=LONG)
            next(stream)
        with pytest.raises(openai.APIError, match="worker"):
            list(stream)
        assert web.get("/health").status_code == 503
        assert web.get("/live").status_code == 200
        assert web.get("/v1/cluster").json()["workers"] == []


@pytest.fixture(scope="module")
def narrow(scripted_model):
    """One sequence can run, and two can wait."""
    flags = ["--max-num-seqs", 1, "--max-queued-requests", 2, "--threads", 1]
    with Server(scripted_model, *flags) as server:
        yield server.ready()


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_hang_ups_empty_it(narrow, stream):
    request = post_bytes("/v1/completions", LONG | {"stream": stream})
    with web_client(narrow) as web:
        before = generated_tokens(web)
        with connect(narrow, request):
            eventually(lambda: load(web)[2] > 0)
            with connect(narrow, post_bytes("/v1/completions", LONG | {"n": 2, "stream": stream})):
                eventually(lambda: load(web)[:2] == (1, 2))
                full = web.post("/v1/completions", json={"prompt": "a", "stream": stream})
                assert (full.status_code, full.headers["retry-after"]) == (429, "1")
                assert "2 can wait" in full.text
            eventually(lambda: load(web)[:2] == (1, 0))
        eventually(lambda: load(web) == (0, 0, 0))
        assert generated_tokens(web) - before < LONG["max_tokens"]


def test_the_queue_is_bounded_in_prompt_tokens(scripted_model):
    def request(prompts):
        return {"prompt": [[1] * 32000] * prompts, "n": 128, "max_tokens": 1, "stream": True}

    flags = ["--threads", 1, "--worker-timeout", PATIENCE_S]
    with Server(scripted_model, *flags) as server, web_client(server.ready()) as web:
        never = web.post("/v1/completions", json=request(9))
        assert never.status_code == 400
        assert f"{9 * 128 * 32000} prompt tokens" in never.text
        assert f"the limit is {2**25}" in never.text
        [worker] = web.get("/v1/cluster").json()["workers"]
        os.kill(worker["pid"], signal.SIGSTOP)  # So that nothing finishes.
        try:
            for _ in range(2):  # A hang-up gives the room back.
                with connect(server, post_bytes("/v1/completions", request(8))) as stream:
                    assert stream.recv(12) == b"HTTP/1.1 200"
                    full = web.post("/v1/completions", json=request(1))
                    assert (full.status_code, f"the limit is {2**25}" in full.text) == (429, True)
                eventually(lambda: load(web)[:2] == (0, 0))
        finally:
            os.kill(worker["pid"], signal.SIGCONT)


@pytest.mark.parametrize("read_at_last", [False, True])
def test_an_unread_log_holds_up_nothing(scripted_model, read_at_last):
    command = [ANYSHARD, "serve", scripted_model, "--port=0", "--grpc-port=0", "--threads=1"]
    request = {"prompt": ["a"] * 2000, "max_tokens": 1, "request_id": "x" * 128}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            example = next(line for line in process.stderr if "try: curl" in line)
            with web_client(SimpleNamespace(url=re.search(r"http://[\d.:]+", example)[0])) as web:
                for _ in range(3):
                    assert web.post("/v1/completions", json=request).status_code == 200
            process.terminate()
            if read_at_last:
                log = process.stderr.read()
                dropped = sum(map(int, re.findall(r"(\d+) log lines were dropped", log)))
                assert 0 < dropped == 6000 - log.count("outcome=")
            assert process.wait(PATIENCE_S) == 0
        finally:
            process.kill()


def test_a_refused_prompt_cancels_the_others_of_its_list(web):
    before = generated_tokens(web)
    assert web.post("/v1/completions", json=LONG | {"prompt": [[1], [-1]]}).status_code == 400
    eventually(lambda: load(web) == (0, 0, 0))
    assert generated_tokens(web) - before < LONG["max_tokens"]


def test_a_slow_reader_delays_nobody_and_loses_nothing(scripted_server, web):
    request = {"prompt": ["a" * 1000] * 8, "prompt_logprobs": 20, "max_tokens": 50}
    request |= {"ignore_eos": True, "stream": True}
    before = generated_tokens(web)
    with connect(scripted_server, post_bytes("/v1/completions", request, "1.0")) as slow:
        eventually(lambda: generated_tokens(web) - before == 400)
        assert events(web.post("/v1/completions", json={"prompt": "a", "stream": True}).text)
        body = read_to_end(slow).split(b"\r\n\r\n")[1]
    assert len(body) > 10 * 2**20  # More than the sockets' buffers hold.
    assert len(events(body.decode())) == 400


def test_a_thousand_open_streams(scripted_model):
    count = 1000
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    if hard < 2 * count:
        pytest.skip(f"only {hard} files may be open")
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    few_files = ["sh", "-c", 'ulimit -Sn 256 && exec "$@"', "-"]
    flags = ["--threads", 1, "--worker-timeout", PATIENCE_S]
    with Server(scripted_model, *flags, prefix=few_files) as server, web_client(server) as web:
        server.ready()
        [worker] = web.get("/v1/cluster").json()["workers"]
        request = {"max_tokens": 20, "ignore_eos": True, "stream": True, "return_token_ids": True}
        os.kill(worker["pid"], signal.SIGSTOP)  # So that all are open at once.
        streams = [
            connect(server, post_bytes("/v1/completions", request | {"prompt": prompt}, "1.0"))
            for prompt in ([i % 256, i // 256] for i in range(count))
        ]
        eventually(lambda: sum(load(web)[:2]) == count)
        os.kill(worker["pid"], signal.SIGCONT)
        for i, stream in enumerate(streams):
            chunks = events(read_to_end(stream).decode().split("\r\n\r\n")[1])
            choices = [chunk["choices"][0] for chunk in chunks]
            assert choices[0]["prompt_token_ids"] == [i % 256, i // 256]
            assert sum(len(choice["token_ids"]) for choice in choices) == 20
        eventually(lambda: load(web) == (0, 0, 0))


def test_a_stream_that_outlasts_the_drain_is_told_why(scripted_model):
    with Server(scripted_model, "--threads", 1, "--drain-timeout", 0) as server:
        request = post_bytes("/v1/completions", LONG | {"stream": True}, "1.0")
        stream = connect(server.ready(), request)
        assert stream.recv(12) == b"HTTP/1.1 200"
        server.popen.terminate()
        last = events(read_to_end(stream).decode().split("\r\n\r\n")[1])[-1]
        assert (last["error"]["code"], "stopping" in last["error"]["message"]) == (503, True)
        assert server.wait() == 0
