"""HTTP itself, mostly on bare sockets."""

import json
from http.client import HTTPResponse

import openai
import pytest

from tests.support.http_client import (
    connect,
    events,
    openai_client,
    post_bytes,
    read_to_end,
    web_client,
)
from tests.support.processes import Server

STREAM = {"prompt": "a", "max_tokens": 3, "temperature": 0, "stream": True}
TEXT = '<think>Two "cities".</think>'
PAGE = "https://app.example"


def read_response(connection, method="POST"):
    response = HTTPResponse(connection, method=method)
    response.begin()
    return response.status, response.read().decode()


def text_of(stream):
    return "".join(chunk["choices"][0]["text"] for chunk in events(stream))


def test_one_connection_serves_streams_errors_and_head(scripted_server):
    with connect(scripted_server) as connection:
        for _ in range(2):
            connection.sendall(post_bytes("/v1/completions", STREAM))
            assert text_of(read_response(connection)[1]) == TEXT
            connection.sendall(post_bytes("/v1/completions", {}))
            assert read_response(connection)[0] == 400
            connection.sendall(b"HEAD /health?probe=1 HTTP/1.1\r\n\r\n")
            assert read_response(connection, "HEAD") == (200, "")


def test_pipelined_requests_are_answered_in_order(scripted_server):
    last = b"GET /live HTTP/1.1\r\nConnection: close\r\n\r\n"
    replies = read_to_end(connect(scripted_server, post_bytes("/v1/completions", STREAM) + last))
    _, first, second = replies.split(b"HTTP/1.1 200 OK\r\n")
    assert first.endswith(b"[DONE]\n\n\r\n0\r\n\r\n")
    assert second.endswith(b'{"status":"live"}')


def test_a_stream_to_http_1_0_has_no_chunks(scripted_server):
    reply = read_to_end(connect(scripted_server, post_bytes("/v1/completions", STREAM, "1.0")))
    head, body = reply.decode().split("\r\n\r\n")
    assert "chunked" not in head
    assert text_of(body) == TEXT


def test_a_chunked_body(web):
    pieces = (bytes([byte]) for byte in json.dumps(STREAM).encode())
    assert text_of(web.post("/v1/completions", content=pieces).text) == TEXT


def test_expect_continue(scripted_server):
    head, body = post_bytes("/v1/completions", STREAM).split(b"\r\n\r\n")
    with connect(scripted_server, head + b"\r\nExpect: 100-continue\r\n\r\n") as connection:
        assert connection.recv(100) == b"HTTP/1.1 100 Continue\r\n\r\n"
        connection.sendall(body)
        assert text_of(read_response(connection)[1]) == TEXT


@pytest.mark.parametrize(
    ("rest", "status"),
    [
        (b"no colon\r\n\r\n", 400),
        (b"Content-Length: -1\r\n\r\n", 400),
        (b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n{}", 400),
        (b"Transfer-Encoding: gzip\r\n\r\n", 400),
        (b"Transfer-Encoding: chunked\r\n\r\nxyz\r\n", 400),
        (b"Content-Length: 99999999999\r\nExpect: 100-continue\r\n\r\n", 413),
        pytest.param(b"Cookie: " + b"x" * 40000 + b"\r\n\r\n", 431, id="long header"),
        pytest.param(b"A: b\r\n" * 20000 + b"\r\n", 431, id="many headers"),
        pytest.param(
            b"Transfer-Encoding: chunked\r\n\r\n0\r\nA: " + b"x" * 70000 + b"\r\n\r\n",
            431,
            id="long trailer",
        ),
    ],
)
def test_broken_requests_get_an_error_and_a_close(scripted_server, rest, status):
    reply = read_to_end(connect(scripted_server, b"POST /tokenize HTTP/1.1\r\n" + rest))
    head, body = reply.split(b"\r\n\r\n")
    assert head.startswith(b"HTTP/1.1 %d " % status)
    assert json.loads(body)["error"]["code"] == status


def test_request_ids(web):
    def reply_id(path, offered):
        return web.get(path, headers={"X-Request-Id": offered}).headers["x-request-id"]

    assert reply_id("/live", "mine-1") == reply_id("/absent", "mine-1") == "mine-1"
    made_up = {reply_id("/live", offered) for offered in ["", "", "x" * 129, b"\xff"]}
    assert [len(one) for one in made_up] == [32] * 4


def test_no_page_is_allowed_by_default(web):
    assert "access-control-allow-origin" not in web.get("/live", headers={"Origin": PAGE}).headers


@pytest.fixture(scope="module")
def guarded(scripted_model):
    flags = ["--api-key", "first", "--api-key", "second", "--allowed-origins", PAGE]
    with Server(scripted_model, *flags, "--threads", 1) as server:
        yield server.ready()


def test_api_keys(guarded):
    for key in ["first", "second"]:
        with openai_client(guarded, key) as client:
            assert client.completions.create(model="", prompt="a").choices[0].text
    with openai_client(guarded, "firs") as client, pytest.raises(openai.AuthenticationError):
        client.completions.create(model="", prompt="a")
    with web_client(guarded) as web:
        for path in ["/health", "/live", "/version", "/metrics"]:
            assert web.get(path).status_code == 200
        for path in ["/v1/models", "/v1/models/x", "/v1/cluster", "/v1/cluster/", "/%761/cluster"]:
            assert web.get(path).status_code == 401
        for path in ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"]:
            assert web.post(path, content=b" " * 2**22).status_code == 401


def test_cors(guarded):
    asking = {"Access-Control-Request-Method": "POST"}
    asking["Access-Control-Request-Headers"] = "authorization, content-type"
    with web_client(guarded) as web:
        preflight = web.options("/v1/completions", headers={"Origin": PAGE, **asking})
        assert preflight.status_code == 200
        assert preflight.headers["access-control-allow-origin"] == PAGE
        assert preflight.headers["access-control-allow-headers"] == "authorization, content-type"
        refused = web.get("/v1/models", headers={"Origin": PAGE})
        assert (refused.status_code, refused.headers["access-control-allow-origin"]) == (401, PAGE)
        other = web.options("/v1/completions", headers={"Origin": f"{PAGE}.org", **asking})
        assert "access-control-allow-origin" not in other.headers
