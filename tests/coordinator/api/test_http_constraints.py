"""Each field that constrains an answer reaches the sampler, in Chat and in Completions."""

import json

import pytest

from tests.coordinator.api.conftest import SCRIPT
from tests.coordinator.api.mirror import function, say

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
BASE = {"prompt": "a", "messages": [say("user", "Hi")], "temperature": 0, "max_tokens": 200}


def choice(web, path, fields):
    response = web.post(path, json=BASE | fields)
    assert response.status_code == 200, response.text
    return response.json()["choices"][0]


def answer(web, path, fields):
    found = choice(web, path, fields)
    return found["message"]["content"] if path == CHAT else found["text"]


VALUE = {"z": 'é"', "a": [2**40, 0.5, None]}
SCHEMA = {
    "type": "object",
    "properties": {key: {"const": value} for key, value in VALUE.items()},
    "required": sorted(VALUE),
    "additionalProperties": False,
}
paths = pytest.mark.parametrize("path", [CHAT, COMPLETIONS])


@paths
@pytest.mark.parametrize(
    "fields",
    [
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "n", "schema": SCHEMA},
            }
        },
        {"response_format": {"type": "json_object", "schema": SCHEMA}},
        {"structured_outputs": {"json": SCHEMA, "regex": None, "json_object": False}},
        {"structured_outputs": {"json": json.dumps(SCHEMA)}, "response_format": {"type": "text"}},
        {"extra_body": {"guided_json": SCHEMA}, "guided_choice": [], "grammar": ""},
        {"json_schema": SCHEMA},
    ],
)
def test_a_schema_keeps_its_values_and_its_order(web, path, fields):
    assert list(json.loads(answer(web, path, fields)).items()) == list(VALUE.items())


@paths
@pytest.mark.parametrize(
    "fields",
    [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}],
)
def test_any_object(web, path, fields):
    [brace] = web.post("/tokenize", json={"prompt": "}"}).json()["tokens"]
    assert json.loads(answer(web, path, fields | {"logit_bias": {brace: 10}})) == {}


@paths
@pytest.mark.parametrize(
    "fields",
    [
        {"structured_outputs": {"regex": "0{1}"}},
        {"structured_outputs": {"choice": ["0"]}},
        {"structured_outputs": {"grammar": 'root ::= "0"'}},
        {"guided_regex": "0"},
        {"regex": "[0]"},
        {"guided_choice": ["0"]},
        {"guided_grammar": 'root ::= "0"'},
        {"ebnf": 'root ::= "0"'},
        {"grammar": 'root ::= "0"'},
    ],
)
def test_regex_choice_and_grammar(web, path, fields):
    assert answer(web, path, fields) == "0"


@paths
def test_bad_words_and_allowed_tokens(web, path):
    def ids(**fields):
        return choice(web, path, fields | {"max_tokens": 3, "return_token_ids": True})["token_ids"]

    free, banned = ids(), ids(bad_words=[SCRIPT[1]])
    assert banned[0] == free[0]
    assert free[1] not in banned
    assert ids(allowed_token_ids=[7]) == [7, 7, 7]


@pytest.mark.parametrize(
    ("strict", "tool_choice"),
    [(True, "auto"), (False, "required"), (False, function("weather"))],
    ids=["strict", "required", "named"],
)
def test_a_call_that_is_strict_or_forced_keeps_to_its_schema(web, strict, tool_choice):
    tools = [function("weather", parameters=SCHEMA, strict=strict)]
    fields = {"tools": tools, "tool_choice": tool_choice, "parallel_tool_calls": "false"}
    found = choice(web, CHAT, fields)
    [call] = found["message"]["tool_calls"]
    assert json.loads(call["function"]["arguments"]) == VALUE
    assert found["finish_reason"] == "tool_calls"


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"response_format": "json"}, "response_format must be an object"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema.schema must"),
        ({"response_format": {"schema": SCHEMA}}, "response_format.type is missing"),
        ({"structured_outputs": {"json": 1}}, "structured_outputs.json must be a JSON Schema"),
        ({"structured_outputs": {"json": "{"}}, "not valid JSON"),
        ({"structured_outputs": {"regex": "("}}, "regex"),
        ({"structured_outputs": {"choice": []}}, "structured_outputs.choice is empty"),
        ({"structured_outputs": {"choice": "a"}}, "structured_outputs.choice must be a list"),
        ({"guided_choice": [1]}, "guided_choice[0] must be a string"),
        (
            {"response_format": {"type": "json_object"}, "regex": "a"},
            "regex and response_format both constrain the answer",
        ),
        ({"structured_outputs": {"other": 1}}, 'structured_outputs has the key "other"'),
        ({"format": SCHEMA}, "use response_format"),
        ({"bad_words": "a"}, "bad_words must be a list"),
        ({"allowed_token_ids": [9999]}, "allowed_token_ids"),
        ({"tool_choice": "required"}, "tool"),
        ({"tool_choice": function("other"), "tools": [function("clock")]}, "other"),
    ],
)
def test_a_bad_constraint_is_refused_before_the_stream_begins(web, fields, words):
    response = web.post(CHAT, json=BASE | fields | {"stream": True})
    assert response.status_code == 400, response.text
    assert words in response.json()["error"]["message"]
