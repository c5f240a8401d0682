"""Model downloads against a mock hub, and the cache against huggingface_hub."""

import contextlib
import fcntl
import json
import os
import pty
import random
import ssl
import subprocess
import sys
import time
from collections import namedtuple
from pathlib import Path

import pytest
from mock_hub import REPO, MockHub, etag_of

BIN = Path(os.environ.get("ANYSHARD_BIN_DIR", Path(__file__).parents[2] / "build" / "bin"))
WEIGHTS = random.Random(0).randbytes(2 << 20)
HALF = len(WEIGHTS) // 2
SMALL = {"config.json": b"{}", "tokenizer.json": b'{"a": 1}', "tokenizer_config.json": b""}
SINGLE = SMALL | {"model.safetensors": WEIGHTS}
STRAYS = {"consolidated.safetensors": b"1", "pytorch_model.bin": b"2", "README.md": b"3"}
Fetched = namedtuple("Fetched", "folder commit has_weights")


def index_of(*shards):
    index = {"weight_map": {f"tensor{i}": shard for i, shard in enumerate(shards)}}
    return {"model.safetensors.index.json": json.dumps(index).encode()}


def content_of(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


class User:
    """Runs programs in an environment of their own, which knows only the mock hub."""

    def __init__(self, home, hub):
        self.home = home
        self.cache = home / ".cache/huggingface/hub"
        self.env = {"HOME": str(home), "HF_ENDPOINT": hub.url + "/"}

    def start(self, step="weights", model=REPO, revision="", stderr=subprocess.PIPE, **env):
        command = [BIN.resolve() / "fetch_model", model, revision, step]
        return subprocess.Popen(
            command,
            env=self.env | env,
            cwd=self.home,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def finish(self, process):
        out, self.log = process.communicate(timeout=60)
        assert process.returncode == 0, self.log
        folder, commit, has_weights = out.splitlines()
        return Fetched(Path(folder), commit, has_weights == "1")

    def fetch(self, *args, **kwargs):
        return self.finish(self.start(*args, **kwargs))

    def error(self, *args, **kwargs):
        process = self.start(*args, **kwargs)
        _, log = process.communicate(timeout=60)
        assert process.returncode == 1, log
        return log

    def python(self, code, **env):
        env = self.env | {"HF_HUB_DISABLE_TELEMETRY": "1", "HF_HUB_DISABLE_XET": "1"} | env
        command = [sys.executable, "-c", f"from huggingface_hub import *\n{code}"]
        return subprocess.check_output(command, env=env, text=True, timeout=120).strip()

    def partials(self):
        return list(self.cache.rglob("*.incomplete"))

    def start_and_stall(self, hub):
        hub.faults = ["stall"]
        process = self.start(HF_HUB_DOWNLOAD_TIMEOUT="60")
        assert hub.stalled.wait(30)
        deadline = time.monotonic() + 30
        while [p.stat().st_size for p in self.partials()] != [HALF]:
            assert time.monotonic() < deadline
            time.sleep(0.01)
        return process

    def get_killed_halfway(self, hub):
        process = self.start_and_stall(hub)
        process.kill()
        process.communicate()


@pytest.fixture
def hub():
    with contextlib.closing(MockHub()) as hub:
        hub.push(SINGLE | STRAYS)
        yield hub


@pytest.fixture
def user(tmp_path, hub):
    return User(tmp_path, hub)


@pytest.mark.parametrize("sharded", [False, True])
def test_each_step_fetches_only_what_it_needs(hub, user, sharded):
    shards = {"a.safetensors": WEIGHTS, "sub/b #é.safetensors": b"b"}
    small = SMALL | (index_of(*shards) if sharded else {})
    needed = small | shards if sharded else SINGLE
    commit = hub.push(needed | STRAYS)
    folder = user.cache / "models--owner--model/snapshots" / commit
    for step, files in [
        ("config", {"config.json": b"{}"}),
        ("resolve", small),
        ("weights", needed),
    ]:
        assert user.fetch(step) == (folder, commit, step == "weights")
        assert content_of(folder) == files


@pytest.mark.parametrize("name", ["quantize_config.json", "hf_quant_config.json"])
def test_a_quantization_scheme_comes_with_the_config(hub, user, name):
    hub.push(SINGLE | {name: b"{}"})
    assert content_of(user.fetch("config").folder) == {"config.json": b"{}", name: b"{}"}


def test_huggingface_hub_reads_our_download(hub, user):
    ours = user.fetch()
    hub.requests.clear()
    path = user.python(
        "from huggingface_hub import _CACHED_NO_EXIST\n"
        f"assert try_to_load_from_cache({REPO!r}, 'chat_template.jinja') is _CACHED_NO_EXIST\n"
        "scan = scan_cache_dir()\n"
        "assert len(scan.repos) == 1 and not scan.warnings\n"
        f"print(hf_hub_download({REPO!r}, 'model.safetensors'))",
        HF_HUB_OFFLINE="1",
    )
    assert Path(path) == ours.folder / "model.safetensors"
    assert os.readlink(path) == "../../blobs/" + etag_of(path, WEIGHTS)
    assert hub.requests == []


def test_we_read_the_download_of_huggingface_hub(hub, user):
    folder = Path(user.python(f"print(snapshot_download({REPO!r}))"))
    hub.requests.clear()
    assert user.fetch(revision=folder.name) == (folder, folder.name, True)
    assert user.fetch(HF_HUB_OFFLINE="1") == (folder, folder.name, True)
    assert hub.requests == []


@pytest.mark.parametrize("error_codes", [True, False])
def test_a_cached_copy_needs_no_network(hub, user, error_codes):
    hub.error_codes = error_codes
    first = user.fetch()
    assert bool(list(user.cache.rglob("chat_template.jinja"))) == error_codes
    hub.requests.clear()
    hub.down = True
    assert user.fetch(revision=first.commit) == first
    assert user.fetch(HF_HUB_OFFLINE="yes") == first
    assert hub.requests == []
    assert user.fetch() == first
    assert "using the cached copy" in user.log


def test_offline_says_what_is_missing(hub, user):
    assert "HF_HUB_OFFLINE" in user.error(HF_HUB_OFFLINE="1")
    assert hub.requests == []
    user.fetch("resolve")
    assert "weights are not all in the cache" in user.error(HF_HUB_OFFLINE="1")


def test_a_moved_branch_keeps_the_old_copy_usable_and_shares_its_blobs(hub, user):
    old = user.fetch()
    new = hub.push(SINGLE | {"config.json": b'{"new": 1}'})
    assert user.fetch("config").commit == new
    assert user.fetch(HF_HUB_OFFLINE="1") == old
    assert user.fetch().commit == new
    assert user.fetch(HF_HUB_OFFLINE="1").commit == new
    assert len(hub.weight_downloads()) == 1


def test_revisions(hub, user):
    commit = hub.push(SMALL, "refs/pr/1")
    assert user.fetch("resolve", revision="refs/pr/1").commit == commit
    assert user.fetch("resolve", revision="refs/pr/1", HF_HUB_OFFLINE="1").commit == commit
    assert 'no revision "v9"' in user.error(revision="v9")
    assert "not a branch" in user.error(revision="../../x")


@pytest.mark.parametrize("ignore_range", [False, True])
@pytest.mark.parametrize("interruption", ["cut", "stall", "kill"])
def test_an_interrupted_download_continues(hub, user, interruption, ignore_range):
    hub.ignore_range = ignore_range
    if interruption == "kill":
        user.get_killed_halfway(hub)
        assert not user.fetch("resolve").has_weights
    else:
        hub.faults = [interruption]
    assert content_of(user.fetch(HF_HUB_DOWNLOAD_TIMEOUT="1").folder) == SINGLE
    assert [r.range for r in hub.weight_downloads()] == [None, f"bytes={HALF}-"]
    assert user.partials() == []


def test_a_damaged_partial_file_is_replaced(hub, user):
    user.get_killed_halfway(hub)
    user.partials()[0].write_bytes(bytes(HALF))
    assert content_of(user.fetch().folder) == SINGLE


def test_wrong_content_never_enters_the_cache(hub, user):
    hub.corrupt = True
    assert "model.safetensors: the download does not match its checksum" in user.error()
    assert not user.fetch("resolve").has_weights
    assert user.partials() == []


def test_two_processes_download_once(hub, user):
    first = user.start_and_stall(hub)
    second = user.start()
    assert any("waiting for another process" in line for line in second.stderr)
    hub.release.set()
    assert user.finish(first) == user.finish(second)
    assert len(hub.weight_downloads()) == 1


def test_two_processes_agree_where_locks_do_not_work(hub, user):
    first = user.start_and_stall(hub)
    for lock in user.cache.rglob("*.lock"):
        lock.unlink()
    second = user.fetch()
    hub.release.set()
    assert user.finish(first) == second
    assert content_of(second.folder) == SINGLE


def test_a_stuck_holder_of_the_lock_is_left_behind(user):
    user.fetch("resolve")
    name = etag_of(".safetensors", WEIGHTS) + ".lock"
    with open(user.cache / ".locks/models--owner--model" / name, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert user.fetch(HF_HUB_DOWNLOAD_TIMEOUT="1").has_weights
    assert "is stuck" in user.log


def test_the_token_goes_to_the_hub_alone(hub, user):
    hub.gate = "hf_secret"
    assert f"gated: ask for access at {hub.url}/{REPO}, and set HF_TOKEN" in user.error()
    error = user.error(HF_TOKEN="hf_other")
    assert "is valid and has access" in error
    assert "hf_other" not in error
    assert "copy it again" in user.error(HF_TOKEN="hf_a\r\nX: y")
    user.cache.parent.mkdir(parents=True, exist_ok=True)
    (user.cache.parent / "token").write_bytes(b"\xef\xbb\xbfhf_secret\r\n")
    assert user.fetch().has_weights
    assert [r.authorization for r in hub.weight_downloads()] == [None]


def test_a_wrong_name_says_what_to_do(hub, user):
    assert "check the spelling" in user.error(model="owner/typo")
    assert not user.cache.exists()
    hub.requests.clear()
    for path in ["./model", "a/b/c", "../x", "a--b", "", str(user.home / "gone")]:
        assert f'no folder "{path}"' in user.error(model=path)
    assert hub.requests == []


def test_a_folder_wins_over_an_id(hub, user):
    folder = user.home / REPO
    folder.mkdir(parents=True)
    assert "has no config.json" in user.error()
    (folder / "config.json").touch()
    assert user.fetch() == (folder, "", False)
    (folder / "model.safetensors").touch()
    assert user.fetch() == (folder, "", True)
    assert "name the folder" in user.error(model=f"{REPO}/config.json")
    assert hub.requests == []


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"model.gguf": b"1"}, "has no config.json"),
        (SMALL | STRAYS, ".bin and GGUF weights are not supported"),
        (
            SMALL | STRAYS | index_of("consolidated.safetensors", "z.safetensors"),
            "z.safetensors is absent",
        ),
        (SMALL | index_of("../../../x.safetensors"), "not a file name within"),
    ],
)
def test_an_unusable_repository_is_refused_before_any_weights(hub, user, files, message):
    hub.push(files)
    assert message in user.error()
    assert hub.weight_downloads() == []


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({"X-Linked-Etag": '"../../x"'}, "no valid ETag"),
        ({"X-Linked-Size": -1}, "no valid Content-Length"),
        ({"X-Linked-Size": 1 << 50}, "needs 1.00 PiB"),
    ],
)
def test_a_bad_description_is_refused_before_any_weights(hub, user, headers, message):
    hub.headers = headers
    assert message in user.error()
    assert hub.weight_downloads() == []


def test_a_server_cannot_send_more_than_it_announced(hub, user):
    hub.headers = {"X-Linked-Size": 10}
    assert "not asked for" in user.error()


def test_a_busy_hub_is_tried_again_but_not_for_ever(hub, user):
    hub.busy = 100
    assert "HTTP 503" in user.error()
    hub.busy = 2
    assert user.fetch().has_weights


def test_settings(user):
    huge = {"HF_HUB_ETAG_TIMEOUT": "1500000000", "HF_HUB_DOWNLOAD_TIMEOUT": "9" * 30}
    for name, cache in [
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("HF_HOME", "hub"),
        ("HF_HUB_CACHE", ""),
    ]:
        folder = user.fetch(**huge, **{name: f"~/{name}"}).folder
        assert folder.parents[2] == user.home / name / cache
    assert "HF_HUB_ETAG_TIMEOUT" in user.error(HF_HUB_ETAG_TIMEOUT="soon")
    (user.home / "file").touch()
    assert "set HF_HOME to a writable folder" in user.error(HF_HOME="~/file")


def test_certificates_are_checked(tmp_path):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=hub -addext"
    names = "subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), names, "-keyout", key, "-out", certificate], check=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with contextlib.closing(MockHub(tls)) as hub:
        hub.push(SINGLE)
        user = User(tmp_path, hub)
        assert "certificates to trust" in user.error()
        for name in ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"]:
            assert user.fetch(HF_HOME=name, **{name: str(certificate)}).has_weights


def test_only_a_terminal_gets_a_bar(hub, user):
    hub.faults = ["slow", "slow"]
    user.fetch(HF_HOME="piped")
    assert "downloading 2.00 MiB" in user.log
    assert "\x1b" not in user.log
    screen, terminal = pty.openpty()
    user.fetch(stderr=terminal)
    os.close(terminal)
    shown = b""
    with open(screen, "rb", buffering=0) as output, contextlib.suppress(OSError):
        while chunk := output.read(4096):
            shown += chunk
    assert b"\r[====" in shown
    assert b"of 2.00 MiB" in shown
