"""Clients of a server with TLS, and the files that such a server takes."""

import contextlib
import json
import re
import shutil
import ssl
from urllib.parse import urlsplit

import grpc
import httpx
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from tests.support.http_client import connect, events, post_bytes, read_to_end
from tests.support.processes import PATIENCE_S, Server, eventually, run

COMPLETION = {"prompt": "Hello", "max_tokens": 40, "temperature": 0, "ignore_eos": True}


def https(server, authority):
    return httpx.Client(
        base_url=server.url, verify=authority.context(), timeout=PATIENCE_S, trust_env=False
    )


def shake_hands(server, context):
    # The end of a reply without a length must come with TLS's own notice.
    return context.wrap_socket(
        connect(server), server_hostname="localhost", suppress_ragged_eofs=False
    )


def grpc_answers(server, authority):
    credentials = grpc.ssl_channel_credentials(authority.pem.read_bytes())
    options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    with grpc.secure_channel(server.grpc_address, credentials, options) as channel:
        try:
            check = health_pb2_grpc.HealthStub(channel).Check
            return bool(check(health_pb2.HealthCheckRequest(), timeout=PATIENCE_S).status)
        except grpc.RpcError:
            return False


@pytest.fixture(scope="module")
def server(dummy, ours):
    files = ours.flags("coordinator")
    flags = ["--ssl-certfile", files[1], "--ssl_keyfile", files[3], "--tls-client-ca", ours.pem]
    with Server(*dummy, *flags, "--tp", 2) as server:
        yield server.ready()


def test_a_stream_gives_what_one_reply_does(server, ours):
    assert server.url.startswith("https://")
    with https(server, ours) as web:
        whole = web.post("/v1/completions", json=COMPLETION).json()["choices"][0]["text"]
        stream = web.post("/v1/completions", json=COMPLETION | {"stream": True})
    assert stream.headers["Transfer-Encoding"] == "chunked"
    assert whole == "".join(event["choices"][0]["text"] for event in events(stream.text)) != ""


def test_bodies_of_many_records_go_both_ways(server, ours):
    with https(server, ours) as web:
        piece = web.post("/detokenize", json={"tokens": [3000]}).json()["prompt"]
        body = json.dumps({"tokens": [3000] * 8000}).encode() + b" " * 2**22
        chunks = (body[i : i + 50_000] for i in range(0, len(body), 50_000))
        for content in [body, chunks]:
            assert web.post("/detokenize", content=content).json()["prompt"] == piece * 8000


@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_pipelined_requests_and_an_orderly_end(server, ours, version):
    context = ours.context()
    context.minimum_version = context.maximum_version = version
    connection = shake_hands(server, context)
    last = post_bytes("/v1/completions", COMPLETION | {"stream": True}, version="1.0")
    connection.sendall(b"GET /live HTTP/1.1\r\n\r\n" * 100 + last)
    replies = read_to_end(connection)
    assert replies.count(b"HTTP/1.1 200") == 101
    assert replies.endswith(b"data: [DONE]\n\n")


def test_a_client_that_leaves_ends_its_request(server, ours):
    endless = COMPLETION | {"stream": True, "max_tokens": 8000, "request_id": "leaver"}
    with shake_hands(server, ours.context()) as connection:
        connection.sendall(post_bytes("/v1/completions", endless))
        assert connection.recv(12) == b"HTTP/1.1 200"
    assert "cancel" in server.await_log(r"leaver.*\n")[0].lower()


def test_plain_http_is_told_and_not_served(server):
    reply = read_to_end(connect(server, post_bytes("/v1/completions", COMPLETION)))
    assert reply.startswith(b"HTTP/1.1 400")
    assert b"write https://" in reply


def test_a_stalled_or_broken_handshake_holds_up_nobody(server, ours, theirs):
    with connect(server, b"\x16\x03\x01"), connect(server, b"\x16" * 100) as broken:
        with contextlib.suppress(ConnectionResetError):
            assert b"HTTP" not in read_to_end(broken)
        with https(server, theirs) as web, pytest.raises(httpx.ConnectError, match="VERIFY"):
            web.get("/live")
        with https(server, ours) as web:
            assert web.get("/health").status_code == 200


def test_grpc_clients_need_tls_but_no_certificate(server, ours, theirs):
    assert grpc_answers(server, ours)
    status = ["status", "--coordinator", server.grpc_address]
    assert re.search("State +ready", run(*status, "--tls-ca", ours.pem).stdout)
    for flags in [
        [],
        ["--tls"],
        ["--tls-ca", theirs.pem],
        ["--tls-ca", ours.pem, "--tls-server-name", "node9"],
    ]:
        assert "TLS" in run(*status, *flags, status=1).stderr


def test_a_worker_at_the_https_port_is_told(server, ours):
    address = urlsplit(server.url).netloc
    result = run("worker", "--coordinator", address, "--tls-ca", ours.pem, status=1)
    assert "--grpc-port" in result.stderr


def test_renewed_files_are_taken_up_once_they_match(dummy, ours, theirs, tmp_path):
    def install(authority, name):
        shutil.copy(authority.folder / f"coordinator.{name}", tmp_path / name)

    def trusted_by(authority):
        with https(server, authority) as web:
            try:
                return web.get("/live").is_success, grpc_answers(server, authority)
            except httpx.ConnectError:
                return False, grpc_answers(server, authority)

    install(ours, "pem")
    install(ours, "key")
    flags = ["--tls-cert", tmp_path / "pem", "--tls-key", tmp_path / "key", "--workers", 1]
    with Server(*dummy, *flags, command="coordinator") as server, https(server, ours) as kept:
        assert kept.get("/live").is_success
        install(theirs, "key")
        assert trusted_by(ours) == (True, True)
        server.await_log("goes on with the earlier files.*does not belong")
        install(theirs, "pem")
        eventually(lambda: trusted_by(theirs) == (True, True))
        assert trusted_by(ours) == (False, False)
        assert kept.get("/live").is_success


def test_one_file_as_windows_saves_it_with_a_chain_and_an_rsa_key(dummy, ours, tmp_path):
    ours.extend("""
        new -CA ca.pem -CAkey ca.key -subj /CN=middle -keyout middle.key -out middle.pem \
          -addext keyUsage=keyCertSign
        openssl req -x509 -newkey rsa:2048 -noenc -CA middle.pem -CAkey middle.key -subj /CN=far \
          -keyout far.key -out far.pem -addext subjectAltName=IP:127.0.0.1
    """)
    text = "".join((ours.folder / n).read_text() for n in ["far.pem", "middle.pem", "far.key"])
    both = tmp_path / "all in one.pem"
    both.write_text(text, encoding="utf-8-sig", newline="\r\n")
    flags = ["--tls-cert", both, "--tls-key", both, "--workers", 1]
    with Server(*dummy, *flags, command="coordinator") as server, https(server, ours) as web:
        assert web.get("/live").is_success
        assert grpc_answers(server, ours)


def test_unusable_files_are_refused_by_name(ours):
    ours.shell("""
        openssl pkey -in worker.key -aes256 -passout pass:unknown -out locked.key
        openssl x509 -in worker.pem -outform DER -out worker.der
        head -n 4 worker.pem | cat worker.pem - > cut.pem
    """)
    key_lines = (ours.folder / "worker.key").read_text().splitlines()[1:-1]
    for command in [["serve", "absent"], ["worker", "--coordinator", "127.0.0.1:1"]]:
        for certificate, key, message in [
            ("absent.pem", "worker.key", r"--tls-cert: cannot read \S+absent.pem"),
            ("worker.der", "worker.key", r"--tls-cert \S+worker.der: it holds no certificate"),
            ("worker.key", "worker.pem", r"--tls-cert \S+worker.key: it holds no certificate"),
            ("cut.pem", "worker.key", r"--tls-cert \S+cut.pem: .* cut short"),
            ("worker.pem", "worker.pem", r"--tls-key \S+worker.pem: it holds no private key"),
            ("worker.pem", "locked.key", r"--tls-key \S+locked.key: the key is encrypted"),
            ("ca.pem", "worker.key", r"ca.pem with --tls-key \S+worker.key: .* does not belong"),
        ]:
            flags = ["--tls-cert", ours.folder / certificate, "--tls-key", ours.folder / key]
            error = run(*command, *flags, status=2).stderr
            assert re.search(message, error)
            assert not any(line in error for line in key_lines)


def test_half_of_the_flags_never_means_plain_text(ours):
    files = ours.flags("coordinator")
    pasted = (ours.folder / "coordinator.key").read_text()
    for flags, message in [
        (files[:2], "--tls-key"),
        (files[2:], "--tls-cert"),
        (["--tls-client-ca", ours.pem], "--tls-cert"),
        (["--tls-cert", "", "--tls-key", ""], "must not be empty"),
        ([*files[:2], f"--tls-key={pasted}"], "path, not its content"),
    ]:
        error = run("serve", "absent", *flags, status=2).stderr
        assert message in error
        assert "PRIVATE" not in error
