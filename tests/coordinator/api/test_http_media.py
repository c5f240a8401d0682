"""Images, video and audio are refused, and never passed over in silence."""

import json

import grpc
import pytest

from tests.support.rpc import Rpc

DATA = "data:application/octet-stream;base64,AAAA"
HELLO = {"role": "user", "content": "What is this?"}


def with_part(part):
    return {"messages": [HELLO | {"content": [{"type": "text", "text": "What is this?"}, part]}]}


CHATS = {
    "image_url": with_part({"type": "image_url", "image_url": {"url": DATA}}),
    "image": with_part({"type": "image", "image": DATA}),
    "video_url": with_part({"type": "video_url", "video_url": {"url": DATA}}),
    "input_audio": with_part({"type": "input_audio", "input_audio": {"data": "AAAA"}}),
    "images": {"messages": [HELLO | {"images": ["AAAA"]}]},
    "video_data": {"messages": [HELLO], "video_data": DATA},
}


@pytest.mark.parametrize("chat", CHATS.values(), ids=CHATS)
def test_chat_with_media(scripted_server, web, chat):
    reply = web.post("/v1/chat/completions", json=chat)
    assert reply.status_code == 400
    assert "images, audio" in reply.json()["error"]["message"]
    with (
        Rpc(scripted_server.grpc_address) as rpc,
        pytest.raises(grpc.RpcError, match=r"(?s)INVALID_ARGUMENT.*images, audio"),
    ):
        rpc.generate(prompt={"chat": {"openai_json": json.dumps(chat)}})


def test_completion_with_media(web):
    for body in [
        {"prompt": "x", "image_data": [DATA]},
        {"prompt": "x", "multi_modal_data": {"image": DATA}},
        {"prompt": {"prompt_string": "x", "multimodal_data": ["AAAA"]}},
    ]:
        reply = web.post("/v1/completions", json=body)
        assert (reply.status_code, "images, audio" in reply.text) == (400, True)


def test_empty_fields_ask_for_nothing(web):
    chat = {"messages": [HELLO | {"images": [], "audio": None}], "image_data": None}
    assert web.post("/v1/chat/completions", json=chat).status_code == 200
