"""Forced and strict calls in each family's format, from a model that babbles."""

import json
import re

import grpc
import jsonschema
import pytest

from tests.coordinator.grammar.babbler import babbling, schema, write_babbler
from tests.coordinator.grammar.random_schemas import Schemas
from tests.coordinator.text.chat.test_call_round_trip import BUILT_IN, ENDS, renderer
from tests.coordinator.text.chat.test_chat_templates import ASK, THINKERS, call, say

THINK = ["<think>", "</think>"]
TOOL_CALL = ["<tool_call>", "</tool_call>"]
DEEPSEEK = [f"<｜tool▁{s}▁{edge}｜>" for s in ["call", "calls"] for edge in ["begin", "end"]]
HARMONY = [f"<|{s}|>" for s in ["start", "channel", "constrain", "message", "end"]]
KIMI = [f"<|tool_{s}_{edge}|>" for s in ["call", "calls_section"] for edge in ["begin", "end"]]
MISTRAL = (["[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"], [])
# For each template, the special tokens and the other added ones.
TOKENS = {
    "deepseek_v32": (["｜DSML｜"], THINK),
    "deepseek_v4": ([], [*THINK, "｜DSML｜"]),
    "deepseek_v41": ([], [*THINK, "｜DSML｜"]),
    "deepseekv3_v5": ([], [*DEEPSEEK, "<｜tool▁sep｜>", *THINK]),
    "gemma4_v10": (['<|"|>', "<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>"], []),
    "glm4": (["<|assistant|>"], []),
    "glm4_7": ([], [*TOOL_CALL, *THINK, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"]),
    "glm4moe": ([], [*TOOL_CALL, *THINK, "</arg_value>"]),
    "gptoss": (HARMONY, []),
    "kimi_k2": ([], [*KIMI, "<|tool_call_argument_begin|>", *THINK]),
    "kimi_k3": (["<|open|>", "<|close|>", "<|sep|>"], []),
    "llama3_1": (["<|python_tag|>"], []),
    "mimo": ([], [*TOOL_CALL, *THINK, "</parameter>"]),
    "minimax_m2": ([], ["<minimax:tool_call>", "</minimax:tool_call>", *THINK, "</parameter>"]),
    "minimax_m3": (["]<]minimax[>["], ["<mm:think>", "</mm:think>"]),
    "ministral": MISTRAL,
    "mistral_lists": MISTRAL,
    "qwen3": ([], [*TOOL_CALL, *THINK]),
    "qwen3_5_think": ([], [*TOOL_CALL, *THINK, "\n</parameter>"]),
    "smollm2": ([], []),
}
# Further tokens, without which no model would come to the end of a tag by chance.
SHORTCUTS = {
    "deepseek_v32": ["</", "parameter>"],
    "deepseek_v4": ["</｜DSML｜parameter>"],
    "deepseek_v41": ["</｜DSML｜ parameter>"],
    "kimi_k3": ["argument", "think"],
    "minimax_m3": ["</"],
}
VARIABLES = {"date_string": "1 Jan 2025", "enable_thinking": True}


@pytest.fixture(scope="module", params=TOKENS)
def family(request, tmp_path_factory):
    name = request.param
    folder = tmp_path_factory.mktemp(name)
    flags = []
    if name in BUILT_IN:
        # A Llama gets none of these templates, so it has one that always writes the same.
        render = renderer(name, tmp_path_factory.mktemp(name))
        [prompt] = render([{"messages": [ASK], "chat_template_kwargs": VARIABLES}])
        (folder / "chat_template.jinja").write_text("{{ " + json.dumps(prompt) + " }}{# tools #}")
        flags = ["--tool-call-parser", name, "--reasoning-parser", name.removesuffix("2")]
    else:
        render = renderer(name, folder)
    special, added = TOKENS[name]
    tokenizer = write_babbler(folder, special, [*added, *SHORTCUTS.get(name, [])])
    with babbling(folder, tokenizer, *flags) as model:
        model.name, model.render = name, render
        yield model


def tool(name, parameters, strict=True):
    function = {"name": name, "description": "", "parameters": parameters, "strict": strict}
    return {"type": "function", "function": function}


def chat(tools, **fields):
    request = {"messages": [ASK], "tools": tools, "chat_template_kwargs": VARIABLES, **fields}
    return {"prompt": {"chat": {"openai_json": json.dumps(request)}}, "truncate_prompt_tokens": 16}


def check_calls(choice, tools):
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in tools}
    # Nothing makes a babbler stop calling, so the last may be cut off.
    for made in choice["calls"][: -1 if choice["finish"] == "LENGTH" else None]:
        validator = jsonschema.Draft202012Validator(schemas[made["name"]])
        validator.validate(json.loads(made["arguments"]))


def random_tools(seed):
    draws = [Schemas(f"{seed} {name}", tame=True) for name in ["f", "f_2"]]
    return [
        tool(name, draw.root(draw.object)) for name, draw in zip(["f", "f_2"], draws, strict=True)
    ]


@pytest.mark.parametrize(
    "seeds", [range(3), pytest.param(range(4, 24), marks=pytest.mark.full)], ids=["few", "many"]
)
def test_forced_calls_satisfy_their_schemas(family, seeds):
    finished = 0
    for seed in seeds:
        tools = random_tools(seed)
        named = {"type": "function", "function": {"name": "f_2"}}
        fields = chat(tools, tool_choice=named if seed % 2 else "required")
        for choice in family.say(seed, n=2, max_tokens=400, **fields):
            check_calls(choice, tools)
            if choice["finish"] == "LENGTH":
                continue
            finished += 1
            assert (choice["finish"], choice["text"]) == ("TOOL_CALLS", ""), seed
            assert seed % 2 == 0 or [made["name"] for made in choice["calls"]] == ["f_2"]
    assert finished >= len(seeds) // 2


PLAN = {
    "type": "object",
    "properties": {
        "count": {"type": "integer", "minimum": 1},
        "done": {"type": "boolean"},
        "mode": {"enum": ["fast", "slow"]},
        "note": {"type": "string", "minLength": 1},
        "steps": {"type": "array", "items": {"$ref": "#/$defs/Step"}},
        "title": {"type": "string", "maxLength": 80},
    },
    "required": ["count", "note"],
    "$defs": {
        "Step": {
            "type": "object",
            "properties": {"at": {"type": "number"}, "do": {"type": "string"}},
        }
    },
}
TOOLS = [tool("plan", PLAN), tool("now", {"type": "object", "properties": {}}, strict=False)]
ARGUMENTS = {"count": 2, "done": False, "mode": "slow", "note": '<b>"é"</b>\n2'}
ARGUMENTS |= {"steps": [{"at": 0.5, "do": "a, b"}, {"do": "7"}], "title": "A plan"}


def written(family, **answer):
    """What the family's own template writes for this reply, without the end of the turn."""
    name = family.name
    if name in {*THINKERS, *BUILT_IN[1:], "ministral", "minimax_m3"}:
        answer["reasoning_content"] = "Hm."
    request = {"messages": [ASK], "tools": TOOLS, "chat_template_kwargs": VARIABLES}
    whole = request | {
        "messages": [ASK, say("assistant", "") | answer],
        "add_generation_prompt": False,
    }
    prompt, text = family.render([request, whole])
    assert text.startswith(prompt)
    if name == "mistral_lists" and "content" in answer:
        return answer["content"]  # This stand-in writes an answer as it does a question.
    end = (ENDS | {"minimax_m3": "[e~["}).get(name)
    return re.split(
        f"{re.escape(end)}|<\\|return\\|>|<turn\\|>" if end else "$^", text.removeprefix(prompt)
    )[0]


def test_the_templates_own_calls_are_allowed(family):
    calls = [call("plan", ARGUMENTS), call("now", {})]
    calls = calls[:1] if family.name in {"gptoss", "llama3_1"} else calls
    text = written(family, tool_calls=calls)
    assert family.allows(text, **chat(TOOLS, tool_choice="required")), text
    assert family.allows(text, **chat(TOOLS)), text
    assert family.allows(text, **chat(TOOLS, parallel_tool_calls=False)) == (len(calls) == 1)


def test_a_strict_tool_is_enforced_though_no_call_is_forced(family):
    text = written(family, tool_calls=[call("plan", ARGUMENTS | {"count": 0})])
    assert not family.allows(text, **chat(TOOLS)), text
    words = written(family, content="No need.")
    assert family.allows(words, **chat(TOOLS)), words
    assert not family.allows(words, **chat(TOOLS, tool_choice="required"))


def test_an_answer_has_its_form_after_free_reasoning(family):
    fields = chat(TOOLS) | schema({"properties": {"n": {"type": "integer"}}, "required": ["n"]})
    text = written(family, content='{"n": 3}')
    assert family.allows(text, **fields), text
    for choice in family.say(n=4, max_tokens=200, **fields):
        check_calls(choice, TOOLS)
        assert choice["finish"] != "STOP" or isinstance(json.loads(choice["text"])["n"], int)


@pytest.mark.parametrize("family", ["qwen3"], indirect=True)
def test_choices_and_their_refusals(family):
    unique = {"properties": {"a": {"type": "array", "uniqueItems": True}}, "required": ["a"]}
    [choice] = family.say(**chat([tool("f", unique, strict=False)], tool_choice="required"))
    assert isinstance(json.loads(choice["calls"][0]["arguments"])["a"], list)
    only = {"mode": "required", "tools": [{"type": "function", "function": {"name": "now"}}]}
    choices = family.say(
        n=8, **chat(TOOLS, tool_choice={"type": "allowed_tools", "allowed_tools": only})
    )
    assert {made["name"] for choice in choices for made in choice["calls"]} == {"now"}

    begun = {"messages": [ASK, say("assistant", "So")], "continue_final_message": True}
    broken = tool("f", {"properties": {"a": {"$ref": "#/missing"}}}, strict=False)
    for why, fields in {
        "is not a JSON pointer": chat([broken], tool_choice="required"),
        "the tool f: at \\$.a, uniqueItems": chat([tool("f", unique)]),
        "there are no tools": chat([], tool_choice="required"),
        "not among the tools": chat(TOOLS, tool_choice={"function": {"name": "other"}}),
        "tool_choice must be": chat(TOOLS, tool_choice="any"),
        "its name must have": chat([tool('a"b', {})]),
        "has begun already": chat(TOOLS, tool_choice="required", **begun),
    }.items():
        with pytest.raises(grpc.RpcError, match=why):
            family.say(**fields)
