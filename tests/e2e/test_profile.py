"""--profile, and the command that sums its file up."""

import contextlib
import fcntl
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter, defaultdict

import httpx
import pytest

from tests.support.gpus import SMALL_CACHE, emulated_gpus
from tests.support.processes import PATIENCE_S, ROOT, Process, Server, eventually, run
from tools.bench import timeline

SMALL = ("--load-format", "dummy", "--threads", 1, "--max-model-len", 30000)
LAYERS = 3


def tracks_of(path):
    """The events of each track, by its name. The file must be strict JSON."""
    events = json.loads(path.read_text())
    names = {e["pid"]: e["args"]["name"] for e in events if e["name"] == "process_name"}
    return {name: [e for e in events if e["pid"] == pid] for pid, name in sorted(names.items())}


def spans(events, category):
    return [event for event in events if event.get("cat") == category]


def ancestries(events):
    """Counts the chains of nested names. Checks that no two spans overlap otherwise."""
    chains, stack = Counter(), []
    for event in (event for event in events if event["ph"] == "X"):
        end = event["ts"] + event["dur"]
        while stack and stack[-1][1] <= event["ts"]:
            stack.pop()
        assert not stack or end <= stack[-1][1], event
        stack.append((event["name"], end))
        chains[tuple(name for name, _ in stack)] += 1
    return chains


def complete(server, tokens):
    request = {"prompt": [1, 2, 3], "max_tokens": tokens, "ignore_eos": True, "temperature": 0}
    httpx.post(f"{server.url}/v1/completions", json=request, timeout=PATIENCE_S).raise_for_status()


@contextlib.contextmanager
def locked(path):
    """Opens the file as a worker does, so that none writes meanwhile."""
    with path.open("r+b") as file:
        fcntl.lockf(file, fcntl.LOCK_EX, 1)
        yield file


def await_steps(path, tracks):
    """Waits for so many tracks to have three decode steps."""

    def written():
        if not path.exists() or not path.stat().st_size:
            return False
        with locked(path) as file:
            path.with_suffix(".copy").write_bytes(file.read())
        found = timeline.read_tracks(path.with_suffix(".copy"))
        return sum(t.phases.get("decode", timeline.Phase()).steps >= 3 for t in found) == tracks

    eventually(written, "steps in the profile")


@pytest.fixture(scope="module")
def generated(tiny_model, tmp_path_factory):
    """The profile of one prefill and five decode steps, on stages of two ranks and one."""
    path = tmp_path_factory.mktemp("profile") / "trace.json"
    path.write_text("an earlier file, which is longer than an empty profile" * 10)
    flags = ["--tp", "2,1", "--prompt", "a b c d", "--max-tokens", 6, "--profile", path]
    run("generate", tiny_model, *SMALL, *flags)
    return path


def test_each_rank_has_all_its_steps(generated):
    tracks = tracks_of(generated)
    assert [name.split(", ")[:2] for name in tracks] == [
        ["rank 0", "stage 0"],
        ["rank 1", "stage 0"],
        ["rank 2", "stage 1"],
    ]
    layers = set()
    for name, events in tracks.items():
        assert socket.gethostname() in name
        steps = [
            (e["name"], e["args"]["tokens"], e["args"]["continues"]) for e in spans(events, "step")
        ]
        assert steps == [("prefill", 4, 0)] + [("decode", 1, 1)] * 5
        layers |= {e["args"]["layer"] for e in events if e["name"] == "MLP"}
    assert layers == set(range(LAYERS))


def test_spans_nest(generated):
    first, _, last = map(ancestries, tracks_of(generated).values())
    assert first["decode", "attention", "AllReduce"]
    assert first["prefill", "MLP", "MatMul"]
    assert first["decode", "Send"]
    assert last["decode", "Receive"]
    assert last["decode", "head", "MatMul"]
    assert last["decode", "send to the coordinator"]
    assert last["load", "Load"]
    assert last["wait for the coordinator",]
    assert not any("AllReduce" in chain for chain in last)


def test_ranks_share_a_clock(generated):
    first, second, _ = (
        [e for e in events if e["name"] == "AllReduce"] for events in tracks_of(generated).values()
    )
    assert first[0]["args"] == {"ranks": 2, "bytes": 4 * 16 * 8}
    # None can leave an all-reduce before the other has entered it.
    for a, b in zip(first, second, strict=True):
        assert max(a["ts"], b["ts"]) <= min(a["ts"] + a["dur"], b["ts"] + b["dur"]) + 5


def test_summary_of_a_run(generated):
    command = [sys.executable, "-m", "tools.bench.timeline", generated]
    text = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True).stdout
    assert text.count("5 decode steps") == text.count("1 prefill steps of 4 tokens") == 3
    assert "AllReduce in MLP" in text
    assert "between steps" in text
    assert " -" not in text
    assert 0 < timeline.control_share(generated) < 1


def test_control_share(tmp_path):
    def span(category, name, start, duration, pid=1, **args):
        times = {"ts": start, "dur": duration}
        return {"ph": "X", "cat": category, "name": name, "pid": pid, "args": args} | times

    events = [
        {"ph": "B", "name": "epoch", "pid": 1, "args": {"stage": 1, "stages": 2}},
        span("step", "prefill", 1000, 500, tokens=9, continues=0),
        span("profile", "write the profile", 1500, 40),
        span("step", "decode", 1550, 100, tokens=1, continues=1),  # After 10 of waiting.
        span("transfer", "Upload", 1550, 5),
        span("block", "MLP", 1555, 90),
        span("kernel", "MatMul", 1555, 60),
        span("collective", "AllReduce", 1620, 20),
        span("step", "decode", 9000, 90, tokens=1, continues=0),  # A new request.
        span("kernel", "MatMul", 9000, 70),
        {"ph": "B", "name": "epoch", "pid": 2, "args": {"stage": 0, "stages": 2}},
        span("step", "decode", 1550, 100, pid=2, tokens=1, continues=0),
    ]
    path = tmp_path / "torn.json"
    lines = "".join(json.dumps(event) + ",\n" for event in events)
    path.write_text('[{"name":"anyshard_profile"},\n' + lines + '{"ph":"X",')
    assert timeline.control_share(path) == (10 + 20 + 20) / 200

    path.write_text("[]")
    with pytest.raises(ValueError, match="is not a file from"):
        timeline.control_share(path)


def test_logits_keep_their_bits(tiny_model, tmp_path):
    command = ["logits", tiny_model, *SMALL, "--token-ids", "5,6,7,8,9", "--tp", 2, "--out"]
    run(*command, tmp_path / "plain")
    run(*command, tmp_path / "traced", "--profile", tmp_path / "trace.json")
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "traced").read_bytes()
    assert [len(spans(e, "step")) for e in tracks_of(tmp_path / "trace.json").values()] == [1, 1]


def test_verify_profiles_the_layout_that_it_checks(tiny_model, tmp_path):
    run("verify", tiny_model, *SMALL, "--against", 2, "--profile", tmp_path / "trace.json")
    (events,) = tracks_of(tmp_path / "trace.json").values()
    # The traced prompt, and the five drawn tokens.
    assert len(spans(events, "step")) == 1 + 5


def test_limit(tiny_model, tmp_path):
    path = tmp_path / "trace.json"
    flags = ["--prefill", 8, "--decode", 40, "--profile", path, "--profile-limit", "100KiB"]
    result = run("bench", tiny_model, *SMALL, *flags)
    assert "decode_tokens_per_s" in result.stdout
    assert result.stderr.count("has reached its --profile-limit") == 1
    assert 80 * 1024 < path.stat().st_size <= 100 * 1024
    (events,) = tracks_of(path).values()
    names = Counter(event["name"] for event in events)
    assert names["head"] == names["prefill"] + names["decode"] > 3


@pytest.mark.parametrize(
    ("path", "cause"),
    [("absent/trace.json", "No such file"), (".", "Is a directory"), ("pipe", "not a regular")],
)
def test_unwritable_path_comes_before_all_else(tmp_path, path, cause):
    os.mkfifo(tmp_path / "pipe")
    complaint = run("bench", tmp_path / "no model", "--profile", tmp_path / path, status=1).stderr
    assert f"--profile: cannot write {tmp_path / path}: {cause}" in complaint


def test_bad_usage(tiny_model):
    assert "--profile" in run("bench", tiny_model, "--profile-limit", "1MiB", status=2).stderr
    assert "empty" in run("bench", tiny_model, "--profile", "", status=2).stderr


def test_interrupted_command_leaves_a_valid_file(tiny_model, tmp_path):
    path = tmp_path / "trace.json"
    flags = ["--prefill", 8, "--decode", 20000, "--profile", path]
    with Process("bench", tiny_model, *SMALL, *flags) as bench:
        await_steps(path, 1)
        bench.popen.terminate()
        assert bench.wait() == -signal.SIGTERM
    (events,) = tracks_of(path).values()
    assert spans(events, "step")


def test_server_that_loses_a_worker(tiny_model, tmp_path):
    path = tmp_path / "trace.json"
    with Server(tiny_model, *SMALL, "--tp", 2, "--profile", path) as server:
        complete(server.ready(), 4)
        await_steps(path, 2)
        # As a worker leaves the file that is killed while it writes.
        with locked(path) as file:
            file.seek(file.read().rindex(b",\n") + 2)
            file.write(b'{"ph":"X","name":"' + b"torn" * 30)
        os.kill(httpx.get(f"{server.url}/v1/cluster").json()["workers"][0]["pid"], signal.SIGKILL)
        complete(server, 4)
        server.popen.terminate()
        assert server.wait() == 0
    steps = defaultdict(list)
    for name, events in tracks_of(path).items():
        steps[name.endswith("epoch 1")].append(len(spans(events, "step")))
    assert len(steps[True]) == 2
    assert min(steps[True]) >= 4
    assert sum(steps[False]) >= 3


def test_worker_keeps_its_own_file_through_a_restart(tiny_model, tmp_path):
    path = tmp_path / "trace.json"
    name = 'a "quoted\\ name'
    begun = time.time()
    with Server(tiny_model, *SMALL, "--workers", 1, command="coordinator") as server:
        flags = ["--coordinator", server.grpc_address, "--name", name, "--profile", path]
        with Process("worker", *flags, "--drain-timeout", 0) as worker:
            complete(server.ready(), 4)
            await_steps(path, 1)
            worker.popen.send_signal(signal.SIGABRT)
            worker.await_log("started afresh")
            complete(server, 4)
            await_steps(path, 2)
            worker.popen.terminate()
            assert worker.wait() == 0
    for track, events in tracks_of(path).items():
        assert track.startswith(f"rank 0, stage 0, {name}, epoch ")
        assert all(begun < event["ts"] / 1e6 < time.time() for event in events)


def test_gpus_run_every_operation_of_every_step(tiny_model, tmp_path):
    """A replayed graph would show none."""
    model = tmp_path / "model"
    model.mkdir()
    config = json.loads((tiny_model / "config.json").read_text()) | {"vocab_size": 64}
    (model / "config.json").write_text(json.dumps(config))
    command = ["logits", model, "--load-format", "dummy", "--token-ids", "5,6,7,8", "--tp", 2]
    command += ["--device", "cuda", "--numerics", "exact", "--max-num-batched-tokens", 1]
    with emulated_gpus(2):
        run(*command, *SMALL_CACHE, "--out", tmp_path / "plain")
        run(*command, *SMALL_CACHE, "--out", tmp_path / "traced", "--profile", tmp_path / "trace")
    assert (tmp_path / "plain").read_bytes() == (tmp_path / "traced").read_bytes()
    tracks = tracks_of(tmp_path / "trace").values()
    assert [sum(e["name"] == "AllReduce" for e in events) for events in tracks] == [
        4 * (1 + 2 * LAYERS)
    ] * 2
