"""Tools under templates that never mention them."""

import json

import pytest

from tests.coordinator.text.chat.test_chat_templates import (
    ASK,
    NOW,
    SYSTEM,
    TIDES,
    TOOLS,
    TWO_CALLS,
    in_parts,
    install,
    reference,
    result,
    run,
    say,
)

# Gemma's has no system turn. Mistral's and Gemma's insist that user and assistant take turns.
NAMES = ["deepseekv3", "deepseekv3_v5", "gemma", "llama3", "mistral", "mistral_v2", "smollm2"]
LISTED = "".join(json.dumps(tool["function"], ensure_ascii=False) + "\n" for tool in TOOLS)
DESCRIPTION = f"""# Tools

You can call these tools:
{LISTED}
To call one, write its name and its arguments in JSON, like this:
<tool_call>
{{"name": "NAME", "arguments": {{"KEY": "VALUE"}}}}
</tool_call>
Its result will come between <tool_response> and </tool_response>. \
If you need no tool, answer as usual."""
CALLS = f"""Checking.
<tool_call>
{{"name": "get_tides", "arguments": {TIDES["function"]["arguments"]}}}
</tool_call>
<tool_call>
{{"name": "now", "arguments": {{}}}}
</tool_call>"""
RESULTS = "<tool_response>\n07:45\n</tool_response>\n<tool_response>\n06:00\n</tool_response>"
CHAT = [ASK, TWO_CALLS | {"reasoning_content": None}, result(NOW, "06:00"), result(TIDES, "07:45")]
PLAIN = [ASK, say("assistant", CALLS), say("user", RESULTS)]


def assert_renders(folder, source, pairs):
    expected = [(True, [reference(source, {"messages": chat})]) for _, chat in pairs]
    assert run(folder, [request for request, _ in pairs]) == expected


@pytest.mark.parametrize("name", NAMES)
def test_tools_calls_and_results_become_text(name, tmp_path):
    source = install(name, tmp_path, mention_tools=False)
    described = [say("system", DESCRIPTION), *PLAIN]
    if name in {"gemma", "mistral"}:
        described = [say("user", f"{DESCRIPTION}\n\n{ASK['content']}"), *PLAIN[1:]]
    pairs = [
        ({"messages": CHAT, "tools": TOOLS}, described),
        ({"messages": CHAT, "tools": TOOLS, "tool_choice": "none"}, PLAIN),
        ({"messages": CHAT}, PLAIN),
    ]
    assert_renders(tmp_path, source, pairs)


def test_the_description_follows_the_systems_own_words(tmp_path):
    source = install("smollm2", tmp_path, mention_tools=False)
    expected = [say("system", f"{SYSTEM['content']}\n\n{DESCRIPTION}"), ASK]
    chats = [[SYSTEM, ASK], [SYSTEM | {"role": "developer"}, ASK]]
    assert_renders(tmp_path, source, [({"messages": c, "tools": TOOLS}, expected) for c in chats])


@pytest.mark.parametrize("name", NAMES)
def test_the_user_may_speak_after_results_and_all_may_come_in_parts(name, tmp_path):
    install(name, tmp_path, mention_tools=False)
    [(ok, [prompt])] = run(tmp_path, [{"messages": [*map(in_parts, [*CHAT, ASK])], "tools": TOOLS}])
    assert ok, prompt
    assert prompt.count("And more.") == 5


@pytest.mark.parametrize("name", NAMES)
def test_calls_are_parsed(name, tmp_path):
    install(name, tmp_path, mention_tools=False)
    output = "</think>" * (name == "deepseekv3") + CALLS
    [(_, fields)] = run(tmp_path, [{"messages": [ASK], "tools": TOOLS}], output)
    assert fields[1:] == ["", "Checking.", "get_tides", TIDES["function"]["arguments"], "now", "{}"]
