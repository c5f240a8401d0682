"""What requests may hold, and how bad ones are refused."""

import json
from collections import Counter

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.http_client import connect, events, openai_client, read_to_end, web_client
from tests.support.processes import Server, run

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
SCHEMA = {"type": "object", "properties": {"zone": {}, "city": {"type": "string"}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": SCHEMA}}
    for name in ["weather", "clock"]
]


def refusal(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert error["code"] == status
    return error["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_reasoning_and_tool_calls(scripted_server, stream):
    request = {"model": "scripted", "messages": MESSAGES, "tools": TOOLS, "temperature": 0}
    with openai_client(scripted_server) as client:
        if stream:  # The package joins the fragments.
            with client.chat.completions.stream(**request) as fragments:
                [choice] = fragments.get_final_completion().choices
        else:
            [choice] = client.chat.completions.create(**request).choices
    message = choice.message
    assert message.reasoning == message.reasoning_content == 'Two "cities".'
    assert not message.content
    calls = message.tool_calls
    assert [(c.type, c.function.name, json.loads(c.function.arguments)) for c in calls] == [
        ("function", "weather", {"city": "東京"}),
        ("function", "clock", {}),
    ]
    assert len({call.id for call in calls}) == 2
    assert choice.finish_reason == "tool_calls"


def test_reasoning_and_later_calls_can_be_left_out(web):
    request = {"messages": MESSAGES, "tools": TOOLS, "temperature": 0}
    request |= {"include_reasoning": False, "parallel_tool_calls": False}
    message = web.post(CHAT, json=request).json()["choices"][0]["message"]
    assert set(message) == {"role", "content", "tool_calls"}
    assert [call["function"]["name"] for call in message["tool_calls"]] == ["weather"]


def test_each_choice_is_parsed_by_itself_and_gets_the_prompt(web):
    request = {"messages": MESSAGES, "tools": TOOLS, "temperature": 0, "n": 3}
    choices = web.post(CHAT, json=request).json()["choices"]
    names = [[call["function"]["name"] for call in c["message"]["tool_calls"]] for c in choices]
    assert names == [["weather", "clock"]] * 3
    request = {"prompt": [1, 2], "n": 3, "return_token_ids": True}
    choices = web.post(COMPLETIONS, json=request).json()["choices"]
    assert [choice["prompt_token_ids"] for choice in choices] == [[1, 2]] * 3


def test_tools_that_the_template_would_drop_are_described_to_the_model(scripted_model, tmp_path):
    template = tmp_path / "plain.jinja"
    template.write_text("{{ messages[0].content }}")
    flags = ["--chat-template", template, "--threads", 1]
    with Server(scripted_model, *flags) as server, web_client(server.ready()) as web:
        request = {"messages": MESSAGES, "tools": TOOLS, "return_token_ids": True}

        def prompt(fields):
            tokens = web.post(CHAT, json=request | fields).json()["prompt_token_ids"]
            return web.post("/detokenize", json={"tokens": tokens}).json()["prompt"]

        described = prompt({"temperature": 0})
        assert all(json.dumps(tool["function"]) in described for tool in TOOLS)
        assert prompt({"temperature": 0, "tools": []}) == "Hi"


@pytest.mark.parametrize("given", ["from-the-body", "a\r\nInjected: 1"])
def test_the_reply_and_the_log_have_one_id(scripted_server, web, given):
    request = {"prompt": "a", "request_id": given}
    headers = web.post(COMPLETIONS, json=request, headers={"X-Request-Id": "other"}).headers
    assert (headers["x-request-id"] == given) == given.isprintable()
    assert "injected" not in headers
    scripted_server.await_log(f"request {headers['x-request-id']}: outcome")


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [("top_p", 2, "top_p"), ("max_tokens", 40000, "32768"), ("n", 128, "has 256000 sequences")],
)
def test_a_list_is_refused_once(scripted_server, web, field, value, words):
    request = {"prompt": ["a"] * 2000, "request_id": f"list-{field}", field: value}
    assert words in refusal(web.post(COMPLETIONS, json=request))
    web.post(COMPLETIONS, json={"prompt": "a", "request_id": f"after-{field}"})
    scripted_server.await_log(f"request after-{field}:")
    assert scripted_server.log.count(f"request list-{field}:") == 1


def test_tool_schemas_keep_their_order(web):
    tokens = web.post("/tokenize", json={"messages": MESSAGES, "tools": TOOLS}).json()["tokens"]
    prompt = web.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt == json.dumps(TOOLS) + "Hi;"


def test_usage_in_every_chunk(web):
    options = {"include_usage": True, "continuous_usage_stats": True}
    request = {"prompt": "abc", "max_tokens": 3, "stream": True, "stream_options": options}
    response = web.post(COMPLETIONS, json=request)
    assert response.headers["content-type"] == "text/event-stream"
    assert [chunk["usage"]["total_tokens"] for chunk in events(response.text)] == [4, 5, 6, 6]


def test_tokens_that_are_parts_of_characters(web):
    request = {"prompt": "aé!", "echo": True, "logprobs": 0, "max_tokens": 0}
    [choice] = web.post(COMPLETIONS, json=request).json()["choices"]
    assert choice["text"] == "aé!"
    assert choice["logprobs"]["tokens"] == ["a", "bytes:\\xc3", "bytes:\\xa9", "!"]
    assert choice["logprobs"]["text_offset"][-1] == 2


def test_bias_truncation_and_tokens_as_ids(web):
    request = {"prompt": [1, 2, 3], "truncate_prompt_tokens": 2, "logit_bias": {"7": 100}}
    request |= {"echo": True, "logprobs": 0, "max_tokens": 1, "return_tokens_as_token_ids": True}
    [choice] = web.post(COMPLETIONS, json=request).json()["choices"]
    assert choice["logprobs"]["tokens"] == ["token_id:2", "token_id:3", "token_id:7"]


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_null_unknown_and_neutral_fields_change_nothing(web, path):
    request = {"prompt": "a", "messages": MESSAGES, "temperature": 0}
    nulls = ["model", "logprobs", "stop", "n", "stream", "stream_options", "tools", "seed"]
    extra = dict.fromkeys(nulls) | {
        "user": "u",
        "made_up": {"x": [1]},
        "response_format": {"type": "text"},
        "best_of": 1,
        "repeat_penalty": 1.0,
        "dry_multiplier": 0,
        "use_beam_search": False,
        "suffix": "",
        "bad_words": [],
        "logit_bias": {},
        "max_tokens": 16.0,
    }
    with_mark = "\ufeff" + json.dumps(request | extra)
    plain = web.post(path, json=request).json()["choices"]
    assert web.post(path, content=with_mark).json()["choices"] == plain


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("response_format", {"type": "structural_tag"}),
        ("structured_outputs", {"whitespace_pattern": " *"}),
        ("structural_tag", "{}"),
        ("functions", [{"name": "clock"}]),
        ("best_of", 2),
        ("use_beam_search", True),
        ("suffix", "end"),
        ("chat_template", "{{ 1 }}"),
        ("modalities", ["text", "audio"]),
        ("typical_p", 0.5),
        ("repeat_penalty", 1.1),
        ("dry_multiplier", 0.8),
    ],
)
def test_what_is_not_implemented_is_refused_by_name(web, field, value):
    for path in [CHAT, COMPLETIONS]:
        message = refusal(web.post(path, json={"prompt": "a", "messages": MESSAGES, field: value}))
        assert message.startswith(field)
        assert "not supported" in message


@pytest.mark.parametrize(
    ("path", "fields", "words"),
    [
        (COMPLETIONS, {"prompt": None}, "prompt must be a string or a list"),
        (COMPLETIONS, {"prompt": []}, "empty"),
        (COMPLETIONS, {"prompt": [1, "a"]}, "prompt[1] must be a whole number"),
        (COMPLETIONS, {"prompt": [1, None]}, "prompt[1] must be a whole number"),
        (COMPLETIONS, {"prompt": [2**32 + 1]}, "prompt[0]"),
        (COMPLETIONS, {"prompt": [266]}, "266 in the prompt is outside the vocabulary, 0 to 265"),
        (COMPLETIONS, {"prompt": ["a", [-1]], "stream": True}, "outside the vocabulary"),
        (COMPLETIONS, {"prompt": "a" * 40000, "stream": True}, "32768"),
        (COMPLETIONS, {"prompt": ["a"] * 2049}, "2049 prompts, but the limit is 2048"),
        (COMPLETIONS, {"prompt": ["a", "b" * 40000]}, "prompt[1]: this model's maximum"),
        (COMPLETIONS, {"prompt": [[1], [1], [1] * 32760]}, "prompt[2]: this model's maximum"),
        (COMPLETIONS, {"prompt": ["a", "", "a"]}, "prompt[1]: the prompt is empty"),
        (COMPLETIONS, {"prompt": ["a" * 1000] * 8, "n": 125, "prompt_logprobs": 20}, "21000000"),
        (COMPLETIONS, {"prompt": ["a"] * 2000, "cache_salt": "s" * 9000}, "cache_salt has 9000"),
        (COMPLETIONS, {"temperature": "hot"}, 'temperature must be a number, but is "hot"'),
        (COMPLETIONS, {"temperature": -1}, "temperature"),
        (COMPLETIONS, {"top_p": 1e300}, "top_p"),
        (COMPLETIONS, {"max_tokens": 1.5}, "max_tokens"),
        (COMPLETIONS, {"max_tokens": -1}, "max_tokens"),
        (COMPLETIONS, {"n": 0}, "n must be"),
        (COMPLETIONS, {"n": 2**31 - 1}, "2147483647"),
        (COMPLETIONS, {"logprobs": -5, "echo": True}, "logprobs"),
        (COMPLETIONS, {"seed": "x"}, "seed"),
        (COMPLETIONS, {"stream": "maybe"}, "stream must be true or false"),
        (COMPLETIONS, {"stream_options": 1}, "stream_options must be an object"),
        (COMPLETIONS, {"stop": [1]}, "stop[0] must be a string"),
        (COMPLETIONS, {"logit_bias": {"x" + "é" * 99: 1}}, "logit_bias must have token ids"),
        (COMPLETIONS, {"tool_choice": "required"}, "only a chat calls tools"),
        (CHAT, {"messages": "Hi"}, "messages must be a list"),
        (CHAT, {"messages": [7]}, "messages[0]"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs needs logprobs"),
        (CHAT, {"logprobs": True, "top_logprobs": 21}, "top_logprobs must be from 0 to 20"),
        (CHAT, {"echo": True}, "echo"),
        ("/tokenize", {"prompt": 1, "messages": None}, "prompt must be a string"),
        ("/detokenize", {}, "tokens must be a list"),
        ("/detokenize", {"tokens": [-1]}, "-1"),
    ],
)
def test_bad_fields(web, path, fields, words):
    assert words in refusal(web.post(path, json={"prompt": "a", "messages": MESSAGES} | fields))


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"", "not valid JSON"),
        (b'{"prompt": ', "line 1, column 12"),
        (b'{"prompt": "\xff"}', "not valid JSON"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b"[]", "must be a JSON object"),
        pytest.param(b"[" * 1_000_000, "limit of 64 levels", id="deep"),
    ],
)
def test_bad_json(web, body, words):
    for path in [CHAT, COMPLETIONS, "/tokenize", "/detokenize", "/v1/responses", "/v1/embeddings"]:
        assert words in refusal(web.post(path, content=body))


def test_wrong_route_or_method(web):
    assert "/v1/chat/completions" in refusal(web.post("/v2/chat", json={}), 404)
    for path in ["/v1/responses/compact", "/v1/responses/resp_1/cancel"]:
        assert refusal(web.post(path, json={}), 404).startswith(f"there is no route {path}")
    assert web.put("/v1/responses/resp_1").headers["allow"] == "GET, HEAD, DELETE"
    assert "does not exist" in refusal(web.get("/v1/models/%ff"), 404)
    response = web.get(COMPLETIONS)
    assert "POST" in refusal(response, 405)
    assert response.headers["allow"] == "POST"


def test_a_body_past_the_limit(web):
    limit = 16 * 2**20
    fits = b'{"tokens": []}'.ljust(limit)
    assert web.post("/detokenize", content=fits).json() == {"prompt": ""}
    message = refusal(web.post("/detokenize", content=fits + b" "), 413)
    assert f"{limit + 1} bytes, but the limit is {limit}" in message
    assert str(limit) in refusal(web.post("/detokenize", content=iter([fits, b" "])), 413)


def counts(web):
    families = text_string_to_metric_families(web.get("/metrics").text)
    return Counter(
        {
            s.labels.get("reason") or f"{s.labels['route']} {s.labels['status']}": s.value
            for family in families
            if family.name in ["anyshard_http_requests", "anyshard_request_failure"]
            for s in family.samples
        }
    )


def test_refusals_are_counted_once_and_logged_without_the_users_text(scripted_model):
    with Server(scripted_model, "--api-key", "k") as server, web_client(server.ready()) as web:
        before = counts(web)
        web.post(CHAT, json={}, headers={"X-Request-Id": "no-key"})
        web.headers["Authorization"] = "Bearer k"
        web.post(CHAT, json={"messages": "private"}, headers={"X-Request-Id": "bad-type"})
        web.post(CHAT, content='{"a": "private', headers={"X-Request-Id": "bad-json"})
        web.post(COMPLETIONS, json={"prompt": "private", "top_p": 2})
        web.post(COMPLETIONS, json={"prompt": "private", "model": "other", "request_id": "own"})
        web.post(COMPLETIONS, json={"prompt": "private", "stream": True})
        web.get("/absent?private")
        read_to_end(connect(server, b"private\r\n\r\n"))
        assert counts(web) - before == {
            f"{CHAT} 401": 1,
            f"{CHAT} 400": 2,
            f"{COMPLETIONS} 400": 1,
            f"{COMPLETIONS} 404": 1,
            f"{COMPLETIONS} 200": 1,
            "other 404": 1,
            "other 400": 1,
            "/metrics 200": 1,
            "unauthorized": 1,
            "invalid": 6,
        }
        for line in [
            f"no-key: refused status=401 method=POST path={CHAT} reason=.*needs an API key",
            "bad-type: refused status=400 .*messages must be a list",
            "bad-json: refused status=400 .*not valid JSON.*column",
            "own: refused status=404 .*the model other does not exist",
            "refused status=400 .*not valid HTTP",
        ]:
            server.await_log(line)
        assert "private" not in server.log


def test_version_and_metrics(web):
    assert web.get("/version").json()["version"] == run("--version").stdout.split()[1]
    families = text_string_to_metric_families(web.get("/metrics").text)
    assert "anyshard_num_requests_running" in [family.name for family in families]
