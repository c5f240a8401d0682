"""Anthropic's Messages API, on a model that reasons and then calls two tools."""

import json

import anthropic
import pydantic
import pytest
from anthropic.types import ErrorResponse, Message, RawMessageStreamEvent

from tests.coordinator.api.conftest import SCRIPT
from tests.coordinator.api.mirror import call, chat, conversation, function, parts, say
from tests.support.http_client import named_events

MESSAGES = "/v1/messages"
SCHEMA = {"type": "object", "properties": {"zone": {}, "city": {"type": "string"}}}
TOOLS = [{"name": name, "input_schema": SCHEMA} for name in ["weather", "clock"]]
HI = say("user", "Hi")
REQUEST = {"model": "scripted", "max_tokens": 200, "messages": [HI], "tools": TOOLS}
THINKING = {"type": "enabled", "budget_tokens": 1024}
EVENT = pydantic.TypeAdapter(RawMessageStreamEvent)


def post(web, **fields):
    return web.post(MESSAGES, json=REQUEST | {"temperature": 0} | fields)


def create(web, **fields):
    """The message, which must be valid by the types of the anthropic package."""
    response = post(web, **fields)
    assert response.status_code == 200, response.text
    Message.model_validate(response.json())
    return response.json()


def error_of(response, status=400):
    assert response.status_code == status, response.text
    return ErrorResponse.model_validate(response.json()).error


def without_ids(blocks):
    return [{k: v for k, v in block.items() if k not in ("id", "signature")} for block in blocks]


THOUGHT = {"type": "thinking", "thinking": 'Two "cities".'}
WEATHER = {"type": "tool_use", "name": "weather", "input": {"city": "東京"}}
CLOCK = {"type": "tool_use", "name": "clock", "input": {}}
TEXT = "".join(SCRIPT[3:-1])


@pytest.mark.parametrize(
    ("fields", "content", "reason"),
    [
        ({"thinking": THINKING}, [THOUGHT, WEATHER, CLOCK], "tool_use"),
        ({}, [WEATHER, CLOCK], "tool_use"),
        (
            {"thinking": {"type": "adaptive", "display": "omitted"}},
            [THOUGHT | {"thinking": ""}, WEATHER, CLOCK],
            "tool_use",
        ),
        (
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
            [WEATHER],
            "tool_use",
        ),
        ({"tool_choice": {"type": "none"}}, parts(TEXT), "end_turn"),
        ({"max_tokens": 6}, [WEATHER], "max_tokens"),
        ({"max_tokens": 1}, parts(""), "max_tokens"),
        ({"tools": [], "stop_sequences": ["東"]}, parts(TEXT.partition("東")[0]), "stop_sequence"),
    ],
)
def test_a_message_whole_and_streamed(scripted_server, web, fields, content, reason):
    whole = create(web, **fields)
    with (
        anthropic.Anthropic(
            base_url=scripted_server.url,
            api_key="none",
            http_client=anthropic.DefaultHttpxClient(trust_env=False),
        ) as client,
        client.messages.stream(**REQUEST | fields, extra_body={"temperature": 0}) as stream,
    ):
        joined = stream.get_final_message().to_dict()
    count = web.post(f"{MESSAGES}/count_tokens", json=REQUEST | fields).json()["input_tokens"]
    for message in [whole, joined]:
        assert (without_ids(message["content"]), message["stop_reason"]) == (content, reason)
        assert message["stop_sequence"] == fields.get("stop_sequences", [None])[0]
        usage = message["usage"]
        assert usage["input_tokens"] + usage["cache_read_input_tokens"] == count
    assert whole["usage"]["output_tokens"] == joined["usage"]["output_tokens"]
    assert joined["usage"]["cache_read_input_tokens"] > 0 or count < 64


def test_the_events_of_a_stream(web):
    events = named_events(post(web, thinking=THINKING, stream=True))
    for event in events:
        EVENT.validate_python(event)
    steps = [(e.get("delta", {}).get("type") or e["type"], e.get("index")) for e in events]

    def block(index, *deltas):
        return [(step, index) for step in ["content_block_start", *deltas, "content_block_stop"]]

    assert [step for i, step in enumerate(steps) if i == 0 or step != steps[i - 1]] == [
        ("message_start", None),
        *block(0, "thinking_delta", "signature_delta"),
        *block(1, "input_json_delta"),
        *block(2, "input_json_delta"),
        ("message_delta", None),
        ("message_stop", None),
    ]
    opened = [event["content_block"] for event in events if "content_block" in event]
    assert without_ids(opened) == [THOUGHT | {"thinking": ""}, WEATHER | {"input": {}}, CLOCK]
    assert events[0]["message"]["usage"]["input_tokens"] > 0
    assert events[-2]["usage"]["output_tokens"] == len(SCRIPT)


def test_a_stream_that_fails(web):
    [token] = web.post("/tokenize", json={"prompt": "a"}).json()["tokens"]
    stuck = {"structured_outputs": {"regex": "ab"}, "allowed_token_ids": [token], "tools": []}
    first, *_, last = named_events(post(web, stream=True, **stuck))
    assert first["type"] == "message_start"
    assert ErrorResponse.model_validate(last).error.type == "invalid_request_error"


def test_arguments_that_are_not_json_do_not_pass_for_a_call(web):
    """The bias has the model write a bracket in place of the city, and start again."""
    ids = {t: web.post("/tokenize", json={"prompt": t}).json()["tokens"][0] for t in SCRIPT[5:7]}
    message = create(web, logit_bias={ids[SCRIPT[5]]: -100, ids[SCRIPT[6]]: 20})
    assert message["content"][0]["input"] == {"INVALID_JSON": '{"city": }'}


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "clock"}])
def test_a_forced_call(web, choice):
    tool = {"name": "clock", "input_schema": {"const": {"zone": "UTC"}}}
    message = create(web, tools=[tool], tool_choice=choice | {"disable_parallel_tool_use": True})
    assert without_ids(message["content"]) == [CLOCK | {"input": {"zone": "UTC"}}]


FORMAT = {"type": "json_schema", "schema": {"const": {"z": 1}}}


@pytest.mark.parametrize(
    "fields", [{"output_config": {"format": FORMAT}}, {"output_format": FORMAT}]
)
def test_structured_output(web, fields):
    [block] = create(web, tools=[], **fields)["content"]
    assert json.loads(block["text"]) == {"z": 1}


def test_what_an_agent_sends_becomes_the_same_conversation_as_its_chat(keyed):
    cached = {"cache_control": {"type": "ephemeral"}}
    billing = "x-anthropic-billing-header: cc_version=2.1.150.539; cc_entrypoint=cli; cch=1fdf3;"
    request = {
        "system": [*parts(billing, "Be brief."), parts("Use tools.")[0] | cached],
        "messages": [
            say("user", parts("One.")),
            say("user", "Two."),
            say(
                "assistant",
                [
                    {"type": "redacted_thinking", "data": "AAAA"},
                    {"type": "thinking", "thinking": "Hm.", "signature": "AAAA"},
                    *parts("Wait."),
                    WEATHER | {"id": "c1"},
                    CLOCK | {"id": "c2"},
                ],
            ),
            say(
                "user",
                [
                    {"type": "tool_result", "tool_use_id": "c1", "content": parts("Rain.")}
                    | cached,
                    {
                        "type": "tool_result",
                        "tool_use_id": "c2",
                        "content": "No.",
                        "is_error": True,
                    },
                    *parts("Go on."),
                ],
            ),
            say("system", "A reminder."),
        ],
        "tools": [TOOLS[0] | {"description": "Tells.", "type": "custom"} | cached],
        "max_tokens": 64000,
        "thinking": {"type": "adaptive"},
        "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "metadata": {"user_id": "someone"},
        "stream": True,
    }
    calls = [call("c1", "weather", '{"city": "東京"}'), call("c2", "clock", "{}")]
    assert conversation(keyed, f"{MESSAGES}?beta=true", request) == chat(
        keyed,
        [
            say("system", parts("Be brief.", "Use tools.")),
            say("user", parts("One.", "Two.")),
            say("assistant", "Wait.", reasoning="Hm.", tool_calls=calls),
            say("tool", "Rain.", tool_call_id="c1"),
            say("tool", "Error: No.", tool_call_id="c2"),
            say("user", "Go on."),
            say("system", "A reminder."),
        ],
        tools=[function("weather", description="Tells.", parameters=SCHEMA)],
        reasoning_effort="high",
    )


def test_a_last_answer_is_continued_and_thinking_is_off_by_default(keyed):
    messages = [HI, say("assistant", "Well,")]
    expected = chat(keyed, messages, continue_final_message=True, enable_thinking=False)
    assert conversation(keyed, MESSAGES, {"messages": messages}) == expected


def test_thinking_that_was_omitted_comes_back_in_its_signature(keyed):
    content = create(keyed, thinking={"type": "adaptive", "display": "omitted"})["content"]
    shown = conversation(keyed, MESSAGES, {"messages": [HI, say("assistant", content), HI]})
    assert shown["messages"][1]["reasoning"] == THOUGHT["thinking"]


def test_max_tokens_ends_with_the_context(keyed):
    def ask(tokens):  # The template adds one.
        return post(keyed, messages=[say("user", "a" * (tokens - 1))], tools=[], max_tokens=64000)

    assert ask(100).json()["stop_reason"] == "end_turn"
    message = ask(1020).json()
    assert message["stop_reason"] == "model_context_window_exceeded"
    assert message["usage"]["output_tokens"] == 4
    assert error_of(ask(1024)).message == "prompt is too long: 1024 tokens > 1023 maximum"


def test_the_key_may_come_in_either_header(keyed):
    assert post(keyed).status_code == 200
    keyed.headers["Authorization"] = "Bearer of another kind"
    assert error_of(post(keyed), 401).type == "authentication_error"
    keyed.headers["x-api-key"] = "second"
    assert post(keyed).status_code == keyed.get("/v1/models").status_code == 200
    del keyed.headers["Authorization"]
    keyed.headers["x-api-key"] = "third"
    assert error_of(post(keyed), 401).message == "the API key is wrong"


def test_every_layer_refuses_in_anthropics_shape(web):
    assert error_of(post(web, model="other"), 404).type == "not_found_error"
    assert "no route" in error_of(web.post(f"{MESSAGES}/batches"), 404).message
    assert "POST" in error_of(web.get(MESSAGES), 405).message
    assert "not valid JSON" in error_of(web.post(MESSAGES, content="{")).message
    assert "limit" in error_of(web.post(MESSAGES, content=b" " * (2**24 + 1)), 413).message
    assert "top_p" in error_of(post(web, top_p=2, stream=True)).message


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AA"}}


def user_says(*blocks):
    return {"messages": [say("user", blocks)]}


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"messages": None}, "messages must be a list of at least one"),
        ({"messages": [say("tool", "x")]}, "messages[0].role must be user, assistant or system"),
        ({"messages": [{"role": "user"}]}, "messages[0].content must be a string or a list"),
        (user_says(7), "messages[0].content[0] must be an object"),
        (user_says(IMAGE), 'messages[0].content[0].type is "image", which is not supported'),
        (user_says({"type": "document"}), 'content[0].type is "document"'),
        (
            user_says({"type": "tool_result", "tool_use_id": "c", "content": [IMAGE]}),
            'content[0].content[0].type is "image"',
        ),
        (user_says({"type": "tool_result"}), "content[0].tool_use_id must be a string"),
        (user_says(CLOCK | {"id": "c"}), "must have the role assistant"),
        ({"system": [IMAGE]}, 'system[0].type is "image"'),
        ({"tools": [{"type": "web_search_20250305"}]}, 'tools[0].type is "web_search_20250305"'),
        ({"tools": [{"name": "f"}]}, "tools[0].input_schema must be an object"),
        ({"tool_choice": "auto"}, "tool_choice must be an object"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice.name must be a string"),
        ({"thinking": {"type": "between_tools"}}, "thinking.type must be"),
        ({"output_config": {"format": {"type": "json_schema"}}}, "output_config.format.schema"),
        ({"stop_sequences": [1]}, "stop_sequences[0] must be a string"),
        ({"mcp_servers": [{"type": "url"}]}, "mcp_servers is a list, which is not supported"),
        ({"context_management": {"edits": [{"type": "compact_20260112"}]}}, "compact_20260112"),
        ({"max_tokens": -1}, "max_tokens"),
    ],
)
def test_bad_requests(web, fields, words):
    error = error_of(post(web, **fields))
    assert (error.type, words in error.message) == ("invalid_request_error", True), error.message
