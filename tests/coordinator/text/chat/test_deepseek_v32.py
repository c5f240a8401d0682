"""DeepSeek V3.2 has no chat template of its own, so it gets the built-in one."""

import hashlib
import json

import pytest

from tests.coordinator.text.chat.test_chat_templates import ASK, REQUESTS, TOOLS, TWO_CALLS, run

# Its makers' encoder has no such options.
PLAIN = [r for r in REQUESTS if not {"add_generation_prompt", "continue_final_message"} & set(r)]
# The start of the SHA-256 of each prompt that SGLang 1.0.1's encoding_dsv32.py makes, with the
# blank lines that the makers have in the instructions about tools. Without thinking, then with.
DIGESTS = [
    "85dc9e34 defa607f 85dc9e34 659f4d7d 8c7b91ac 2f6d5207 40631fd2 5e5c4975 d024078c 65f618a7",
    "089d0be1 373df428 089d0be1 221987c0 20dc5d17 c93d7322 3414388d 930cf15b 1a78d51d 034b5436",
]


def thinking(request, on):
    return request | {"chat_template_kwargs": {"thinking": on}}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "deepseek_v32"}')
    return tmp_path


@pytest.mark.parametrize("on", [False, True])
def test_prompts_are_those_of_the_makers_encoder(folder, on):
    results = run(folder, [thinking(request, on) for request in PLAIN])
    for (ok, [prompt]), digest in zip(results, DIGESTS[on].split(), strict=True):
        assert ok
        assert hashlib.sha256(prompt.encode()).hexdigest().startswith(digest), prompt


def test_thinking_is_off_unless_asked_for(folder):
    asks = [{}, {"reasoning_effort": "high"}, {"chat_template_kwargs": {"enable_thinking": True}}]
    results = run(folder, [{"messages": [ASK]} | ask for ask in asks])
    endings = [prompt.split("<｜Assistant｜>")[1] for _, [prompt] in results]
    assert endings == ["</think>", "<think>", "<think>"]


@pytest.mark.parametrize("on", [False, True])
def test_parses_the_calls_that_it_writes(folder, on):
    request = thinking({"messages": [ASK], "tools": TOOLS}, on)
    answered = request | {"messages": [ASK, TWO_CALLS]}
    [(_, [prompt]), (_, [whole])] = run(folder, [request, answered])
    output = whole.removeprefix(prompt).removesuffix("<｜end▁of▁sentence｜>")

    [(_, [_, reasoning, content, *calls])] = run(folder, [request], output)
    assert (reasoning, content) == ("Both." if on else "", "Checking.")
    functions = [call["function"] for call in TWO_CALLS["tool_calls"]]
    assert calls[::2] == [function["name"] for function in functions]
    assert [*map(json.loads, calls[1::2])] == [json.loads(f["arguments"]) for f in functions]


def test_a_template_in_the_folder_wins(folder):
    (folder / "chat_template.jinja").write_text("own")
    assert run(folder, [{"messages": [ASK]}]) == [(True, ["own"])]
