"""OpenAI's Responses API, on a model that reasons and then calls two tools."""

import json

import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent

from tests.coordinator.api.conftest import SCRIPT
from tests.coordinator.api.mirror import call, chat, conversation, function, parts, say
from tests.support.http_client import named_events

RESPONSES = "/v1/responses"
SCHEMA = {"type": "object", "properties": {"zone": {}, "city": {"type": "string"}}}
TOOLS = [{"type": "function", "name": name, "parameters": SCHEMA} for name in ["weather", "clock"]]
REQUEST = {"input": "Hi", "tools": TOOLS, "temperature": 0}
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


def create(web, **fields):
    """The response, which must be valid by the types of the openai package."""
    response = web.post(RESPONSES, json=REQUEST | fields)
    assert response.status_code == 200, response.text
    Response.model_validate(response.json())
    return response.json()


def stream(web, **fields):
    events = named_events(web.post(RESPONSES, json=REQUEST | fields | {"stream": True}))
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    for event in events:
        EVENT.validate_python(event)
    return events


def without_ids(items):
    return [{k: v for k, v in item.items() if k not in ("id", "call_id")} for item in items]


def function_call(name, arguments, status="completed"):
    return {"type": "function_call", "status": status, "name": name, "arguments": arguments}


THOUGHT = {"type": "reasoning", "status": "completed", "summary": []}
THOUGHT |= {"content": parts('Two "cities".', kind="reasoning_text")}
OUTPUT = [THOUGHT, function_call("weather", '{"city": "東京"}'), function_call("clock", "{}")]


def test_a_whole_response(web):
    response = create(web, metadata={"k": "v"}, instructions="Be brief.")
    assert without_ids(response["output"]) == OUTPUT
    assert len({item["id"] for item in response["output"]}) == 3
    assert (response["status"], response["model"]) == ("completed", "scripted")
    assert (response["tools"], response["metadata"]) == (TOOLS, {"k": "v"})
    counted = web.post(f"{RESPONSES}/input_tokens", json=REQUEST | {"instructions": "Be brief."})
    usage = response["usage"]
    assert usage["input_tokens"] == counted.json()["input_tokens"]
    assert usage["total_tokens"] - usage["input_tokens"] == usage["output_tokens"] == len(SCRIPT)
    assert usage["output_tokens_details"] == {"reasoning_tokens": 2}


def outline(events):
    """Each event's type and item, with a run of deltas as one."""
    steps = [(e["type"].removeprefix("response."), e.get("output_index")) for e in events]
    return [step for i, step in enumerate(steps) if i == 0 or step != steps[i - 1]]


def item_steps(index, text, has_part=True):
    steps = [f"{text}.delta", f"{text}.done"]
    steps = ["content_part.added", *steps, "content_part.done"] if has_part else steps
    return [(step, index) for step in ["output_item.added", *steps, "output_item.done"]]


@pytest.mark.parametrize("tools", [TOOLS, []], ids=["calls", "text"])
def test_the_events_of_a_stream(web, tools):
    events = stream(web, tools=tools)
    calls = [s for i in [1, 2] for s in item_steps(i, "function_call_arguments", has_part=False)]
    assert outline(events) == [
        ("created", None),
        ("in_progress", None),
        *item_steps(0, "reasoning_text"),
        *(calls if tools else item_steps(1, "output_text")),
        ("completed", None),
    ]
    first, last = events[0]["response"], events[-1]["response"]
    assert (first["id"], first["status"], first["output"]) == (last["id"], "in_progress", [])
    assert without_ids(last["output"]) == without_ids(create(web, tools=tools)["output"])
    for index, item in enumerate(last["output"]):
        added, *middle, done = [event for event in events if event.get("output_index") == index]
        empty = {"arguments": ""} if "arguments" in item else {"content": []}
        assert (added["item"], done["item"]) == (item | empty | {"status": "in_progress"}, item)
        assert {event["item_id"] for event in middle} == {item["id"]}
        text = item.get("arguments") or item["content"][0]["text"]
        assert "".join(event.get("delta", "") for event in middle) == text
    assert web.get(f"{RESPONSES}/{last['id']}").json() == last
    assert web.get(f"{RESPONSES}/{last['id']}?stream=true").status_code == 400


def test_a_response_that_is_cut_off_can_be_continued(web):
    last = stream(web, max_output_tokens=6)[-1]
    assert last["type"] == "response.incomplete"
    for response in [last["response"], create(web, max_output_tokens=6)]:
        assert response["status"] == "incomplete"
        assert response["incomplete_details"] == {"reason": "max_output_tokens"}
        cut = function_call("weather", '{"city": "東京"', "incomplete")
        assert without_ids(response["output"]) == [THOUGHT, cut]
        assert create(web, previous_response_id=response["id"])["status"] == "completed"


def test_a_stream_that_fails(web):
    [token] = web.post("/tokenize", json={"prompt": "a"}).json()["tokens"]
    stuck = {"structured_outputs": {"regex": "ab"}, "allowed_token_ids": [token], "tools": []}
    *_, error, failed = stream(web, **stuck)
    assert (error["type"], failed["type"]) == ("error", "response.failed")
    response = failed["response"]
    assert (response["status"], response["output"][0]["status"]) == ("failed", "incomplete")
    assert error["message"] == error["error"]["message"] == response["error"]["message"]
    assert web.get(f"{RESPONSES}/{response['id']}").status_code == 404


@pytest.mark.parametrize(
    ("fields", "names"),
    [
        ({"parallel_tool_calls": False}, ["weather"]),
        ({"tool_choice": "none"}, []),
        ({"tool_choice": {"type": "function", "name": "clock"}}, ["clock"]),
        (
            {
                "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": TOOLS[1:]},
                "parallel_tool_calls": False,
            },
            ["clock"],
        ),
    ],
)
def test_which_tools_are_called(web, fields, names):
    closed = {"type": "object", "properties": {}, "additionalProperties": False}
    tools = [TOOLS[0], TOOLS[1] | {"parameters": closed}]
    response = create(web, tools=tools, max_output_tokens=200, **fields)
    assert [item["name"] for item in response["output"] if "name" in item] == names


def test_structured_text(web):
    schema = {"type": "json_schema", "name": "answer", "schema": {"const": {"z": 1, "a": [True]}}}
    response = create(web, tools=[], text={"format": schema})
    assert json.loads(response["output"][-1]["content"][0]["text"]) == {"z": 1, "a": [True]}
    assert response["text"] == {"format": schema}


def test_a_request_becomes_the_same_conversation_as_its_chat(keyed):
    items = [
        say("developer", "Use tools."),
        say("user", parts("One.", "Two.", kind="input_text"), type="message"),
        {"type": "reasoning", "summary": [], "content": parts("Hm.", kind="reasoning_text")},
        say("assistant", parts("Wait.", kind="output_text"), id="msg_1", status="completed"),
        {"type": "function_call", "call_id": "c1", "name": "weather", "arguments": '{"z": 1}'},
        {"type": "function_call", "call_id": "c2", "name": "f", "namespace": "n", "arguments": ""},
        {"type": "function_call_output", "call_id": "c1", "output": "Rain."},
        {"type": "function_call_output", "call_id": "c2", "output": parts("1", kind="input_text")},
        {"type": "reasoning", "summary": parts("Done.", kind="summary_text")},
        say("assistant", "It rains."),
        say("user", "Thanks."),
        say("user", "Bye."),
    ]
    tools = [
        TOOLS[0] | {"description": "Tells.", "strict": False},
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f"}]},
    ]
    request = {"instructions": "Be brief.", "input": items, "tools": tools}
    request |= {"reasoning": {"effort": "low", "summary": "auto"}, "prompt_cache_key": "k"}
    request |= {"include": ["reasoning.encrypted_content"], "text": {"verbosity": "low"}}
    calls = [call("c1", "weather", '{"z": 1}'), call("c2", "n__f", "{}")]
    assert conversation(keyed, RESPONSES, request) == chat(
        keyed,
        [
            say("system", "Be brief."),
            say("developer", "Use tools."),
            say("user", parts("One.", "Two.")),
            say("assistant", "Wait.", reasoning="Hm.", tool_calls=calls),
            say("tool", "Rain.", tool_call_id="c1"),
            say("tool", "1", tool_call_id="c2"),
            say("assistant", "It rains.", reasoning="Done."),
            say("user", "Thanks."),
            say("user", "Bye."),
        ],
        tools=[function("weather", description="Tells.", parameters=SCHEMA), function("n__f")],
        reasoning_effort="low",
    )


def test_a_call_names_its_namespace(web):
    member = {"type": "function", "name": "f", "parameters": {"const": {}}}
    tools = [{"type": "namespace", "name": "n", "description": "", "tools": [member]}]
    choice = {"type": "function", "name": "f", "namespace": "n"}
    item = create(web, tools=tools, tool_choice=choice, max_output_tokens=200)["output"][-1]
    assert (item["namespace"], item["name"]) == ("n", "f")


def results_for(response):
    ids = [item["call_id"] for item in response["output"] if "call_id" in item]
    return [{"type": "function_call_output", "call_id": one, "output": "OK"} for one in ids]


def test_stored_turns_are_as_if_they_were_sent_again(keyed):
    first = create(keyed, instructions="For the first turn only.")
    second = create(keyed, input=results_for(first), previous_response_id=first["id"])
    assert second["previous_response_id"] == first["id"]
    before = [say("user", "Hi"), *first["output"], *results_for(first)]
    whole = conversation(
        keyed, RESPONSES, {"input": [*before, *second["output"], *results_for(second)]}
    )
    assert [m["role"] for m in whole["messages"]] == ["user", *["assistant", "tool", "tool"] * 2]

    assert keyed.delete(f"{RESPONSES}/{first['id']}").json()["deleted"]
    by_id = {"input": results_for(second), "previous_response_id": second["id"]}
    assert conversation(keyed, RESPONSES, by_id) == whole
    references = [{"type": "item_reference", "id": item["id"]} for item in second["output"]]
    by_items = {"input": [*before, *references, *results_for(second)]}
    assert conversation(keyed, RESPONSES, by_items) == whole


def uses_of(web, response):
    """The status of each way to use a stored response. The last deletes it."""
    path = f"{RESPONSES}/{response['id']}"
    return [
        web.get(path).status_code,
        web.post(RESPONSES, json=REQUEST | {"previous_response_id": response["id"]}).status_code,
        web.post(RESPONSES, json={"input": [{"id": response["output"][1]["id"]}]}).status_code,
        web.delete(path).status_code,
    ]


def test_a_response_is_kept_for_its_key_until_it_is_deleted(keyed):
    response = create(keyed)
    for key, status in [("wrong", 401), ("second", 404), ("first", 200), ("first", 404)]:
        keyed.headers["Authorization"] = f"Bearer {key}"
        assert uses_of(keyed, response) == [status] * 4
    assert uses_of(keyed, create(keyed, store=False)) == [404] * 4
    assert f'route="{RESPONSES}/{{id}}"' in keyed.get("/metrics").text


def test_a_request_recalls_no_more_than_a_body_holds(web):
    first = create(web, input=[say("user", "Hi", ignored="x" * 9 * 2**20)])
    more = [say("user", "Hi", ignored="x" * 8 * 2**20)]
    second = create(web, input=more, previous_response_id=first["id"])
    response = web.post(RESPONSES, json=REQUEST | {"previous_response_id": second["id"]})
    assert (response.status_code, "limit of 16" in response.text) == (400, True)


IMAGE = [{"type": "input_image", "image_url": "data:image/png;base64,AAAA"}]


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": None}, "input must be a string or a list of items"),
        ({"input": []}, "input holds no message"),
        ({"input": [7]}, "input[0] must be an object"),
        ({"input": [{}]}, "input[0].role must be a string"),
        ({"input": [say("tool", "x")]}, "input[0].role must be user,"),
        ({"input": [{"role": "user"}]}, "input[0].content must be"),
        ({"input": [say("user", IMAGE)]}, 'input[0].content[0].type is "input_image", which is'),
        (
            {"input": [{"type": "function_call_output", "call_id": "c", "output": IMAGE}]},
            'input[0].output[0].type is "input_image"',
        ),
        ({"input": [{"type": "web_search_call"}]}, 'input[0].type is "web_search_call"'),
        ({"input": [{"type": "function_call", "call_id": "c", "arguments": ""}]}, "input[0].name"),
        ({"tools": [{"type": "web_search"}]}, 'tools[0].type is "web_search", which is not'),
        ({"tools": [{"type": "custom", "name": "f"}]}, 'tools[0].type is "custom"'),
        ({"tools": [function("f")]}, "tools[0].name must be a string"),
        ({"tools": [TOOLS[0] | {"parameters": 1}]}, "tools[0].parameters must be an object"),
        ({"tool_choice": {"type": "file_search"}}, 'tool_choice.type is "file_search"'),
        ({"tool_choice": "always"}, "tool_choice must be"),
        ({"text": {"format": {"type": "json_schema"}}}, "text.format.schema must be an object"),
        ({"text": {"format": {"type": "xml"}}}, 'text.format.type is "xml"'),
        ({"instructions": ["x"]}, "instructions must be a string"),
        ({"max_output_tokens": -1}, "max_output_tokens must be a whole number from 1"),
        ({"background": True}, "background is true, which is not supported"),
        ({"conversation": "conv_1"}, "use previous_response_id"),
        ({"include": ["message.output_text.logprobs"]}, "include[0] is"),
        ({"n": 2}, "n is 2, which is not supported"),
        ({"top_p": 2, "stream": True}, "top_p"),
    ],
)
def test_bad_requests(web, fields, words):
    response = web.post(RESPONSES, json=REQUEST | fields)
    assert response.status_code == 400, response.text
    assert words in response.json()["error"]["message"]
