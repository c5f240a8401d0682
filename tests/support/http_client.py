"""Clients of the HTTP API, from the official one down to a bare socket."""

import json
import socket
from urllib.parse import urlsplit

import httpx
import openai

from tests.support.processes import PATIENCE_S


def openai_client(server, key="none"):
    return openai.OpenAI(
        base_url=f"{server.url}/v1",
        api_key=key,
        max_retries=0,
        timeout=PATIENCE_S,
        http_client=openai.DefaultHttpxClient(trust_env=False),
    )


def web_client(server):
    return httpx.Client(base_url=server.url, timeout=PATIENCE_S, trust_env=False)


def connect(server, data=b""):
    """Opens a socket and sends `data`."""
    url = urlsplit(server.url)
    connection = socket.create_connection((url.hostname, url.port), PATIENCE_S)
    connection.sendall(data)
    return connection


def post_bytes(path, body, version="1.1"):
    text = json.dumps(body)
    return f"POST {path} HTTP/{version}\r\nContent-Length: {len(text)}\r\n\r\n{text}".encode()


def read_to_end(connection):
    with connection, connection.makefile("rb") as reader:
        return reader.read()


def events(stream):
    """The chunks of a stream of server-sent events, which must have ended properly."""
    *data, done, rest = [event for event in stream.split("\n\n") if not event.startswith(":")]
    assert (done, rest) == ("data: [DONE]", "")
    assert all(event.startswith("data: ") for event in data)
    return [json.loads(event.removeprefix("data: ")) for event in data]


def named_events(response):
    """The events of Responses or Messages, each of which must be named after its type."""
    assert response.headers["content-type"] == "text/event-stream", response.text
    *texts, rest = [event for event in response.text.split("\n\n") if not event.startswith(":")]
    assert rest == ""
    found = []
    for text in texts:
        name, data = text.split("\n")
        found.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {found[-1]['type']}"
    return found
