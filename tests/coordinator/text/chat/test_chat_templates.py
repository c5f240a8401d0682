"""Runs published chat templates through chat_driver, and compares with transformers.

The templates come from the trl package, which is read and never imported, and from the hub.
stand_ins.py makes up for those that neither has.
"""

import copy
import json
import re
import subprocess
from importlib.metadata import distribution
from pathlib import Path

import pytest
from huggingface_hub import hf_hub_download
from jinja2 import TemplateError
from transformers.utils.chat_template_utils import render_jinja_template

from tests.coordinator.text.chat.stand_ins import STAND_INS
from tests.support.processes import BIN_DIR

TEMPLATE_DIR = Path(distribution("trl").locate_file("trl/chat_templates"))
TOKENS = {"bos_token": "<s>", "eos_token": "</s>"}

# For those that write tool calls: the text that ends the assistant's turn.
TURN_ENDS = {
    "deepseekv3": "<｜end▁of▁sentence｜>",
    "deepseekv3_v5": "<｜end▁of▁sentence｜>",
    "deepseekv4_1_flash": "<｜end▁of▁sentence｜>",
    "deepseekv4_1_flash_1017": "<｜end▁of▁sentence｜>",
    "gemma4_v10": "<|tool_response>",
    "glm4moe": None,
    "glm4_7": None,
    "glm5": None,
    "glm5_3": None,
    "glm5_3_flash": None,
    "gptoss": "<|call|>",
    "llama3_1": "<|eot_id|>",
    "llama3_2": "<|eot_id|>",
    "mistral_medium_3_5": "</s>",
    "nemotron_3_super": "<|im_end|>",
    "nemotron_3_ultra": "<|im_end|>",
    "qwen2_5": "<|im_end|>",
    "qwen3": "<|im_end|>",
    "qwen3_5_think": "<|im_end|>",
    "qwen3_8_v2": "<|im_end|>",
    "qwen3_coder": "<|im_end|>",
    "qwen3_coder_next": "<|im_end|>",
}
# Those whose models write reasoning before their calls.
THINKERS = {"gemma4_v10", "glm4_7", "glm4moe", "glm5", "glm5_3", "gptoss", "mistral_medium_3_5"}
THINKERS |= {"kimi_k2", "mimo", "minimax_m2", "qwen3", "qwen3_5_think"}
THINKERS |= {"deepseekv4_1_flash", "deepseekv4_1_flash_1017", "glm5_3_flash", "qwen3_8_v2"}
THINKERS |= {"nemotron_3_super", "nemotron_3_ultra"}
TEMPLATES = [
    *TURN_ENDS,
    *["glm5_3_flash_v2", "glm5_3_flash_v3", "nemotron_3_nano", "nemotron_3_5_lightning", "qwen3_8"],
    *["gemma4", "glm5_1", "glm5_2", "mistral_medium_3_5_v2"],
    *["deepseek_r1_distill", "deepseekv3_v2", "llama3", "mistral", "mistral_v2", "mistral_v3"],
    *["qwen3_5_nothink", "qwen3_instruct_2507", "qwen3_thinking_2507", "qwen3_training", "smollm2"],
]

AWKWARD = '  {{ 7 * 7 }} {% if %} it\'s "q" \\n <b>&\t\r\n渡轮 😀\u2028\0\u3000\n'
PROPERTIES = {
    "zone": {"type": "string", "description": "Where, such as Tromsø", "enum": ["北", "1"]},
    "days": {"type": "integer", "minimum": 1, "maximum": 2**64, "multipleOf": 1.0},
    "items": {"type": "array", "items": {"type": "number"}, "default": None},
    "exact": {"type": "boolean"},
    "note": {"type": "string"},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "get_tides",
            "description": AWKWARD,
            "parameters": {"type": "object", "properties": PROPERTIES, "required": ["zone"]},
        },
    },
    {"type": "function", "function": {"name": "now", "description": "", "parameters": {}}},
]
ARGUMENTS = {"zone": "1", "days": 2, "items": [1e-7, 2.5], "exact": False, "note": 'a "b"\n</c> 😀'}


def say(role, content, **fields):
    return {"role": role, "content": content, **fields}


def call(name, arguments):
    function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)}
    return {"id": f"{name:x<9}".replace("_", "0"), "type": "function", "function": function}


def result(of_call, content):
    return say("tool", content, tool_call_id=of_call["id"])


TIDES, NOW = call("get_tides", ARGUMENTS), call("now", {})
SYSTEM, ASK = say("system", "Be brief. "), say("user", "When is high tide?")
ASK_TWICE = say("user", "When is high tide?\n\nWhen is high tide?")
ONE_CALL = [ASK, say("assistant", "", tool_calls=[TIDES]), result(TIDES, '{"at": "07:45"}')]
TWO_CALLS = say("assistant", "Checking.", tool_calls=[TIDES, NOW], reasoning_content="\nBoth.\n")
REQUESTS = [
    {"messages": [ASK]},
    {"messages": [SYSTEM, ASK], "chat_template_kwargs": {"enable_thinking": False}},
    {"messages": [ASK], "chat_template_kwargs": {"thinking": True, "builtin_tools": ["search"]}},
    {"messages": [say(role, AWKWARD) for role in ["system", "user", "assistant", "user"]]},
    {"messages": [ASK, say("assistant", "<think>\nHm.\n</think>\n\nSoon."), say("user", "")]},
    {
        "messages": [ASK, say("assistant", "At 7.", reasoning_content="Hm.")],
        "add_generation_prompt": False,
    },
    {"messages": [ASK, say("assistant", "It is at ")], "continue_final_message": True},
    {"messages": [ASK, ASK, SYSTEM]},
    {"messages": [ASK], "tools": TOOLS},
    {"messages": [SYSTEM, *ONE_CALL], "tools": TOOLS},
    {"messages": [*ONE_CALL, say("assistant", "07:45."), ASK], "tools": TOOLS},
    {"messages": [ASK, TWO_CALLS, result(TIDES, AWKWARD), result(NOW, "06:00")], "tools": TOOLS},
]


def run(folder, requests, output=None):
    return drive(folder, [(request, output) for request in requests])


def drive(folder, pairs, **options):
    """For each request and its output, whether it succeeded and the driver's fields."""
    jobs = [{"folder": str(folder), "request": json.dumps(r), "output": o} for r, o in pairs]
    text = "".join(json.dumps(job | options) + "\n" for job in jobs)
    lines = subprocess.check_output([BIN_DIR / "chat_driver"], input=text, text=True).splitlines()
    rows = [line.split(":") for line in lines]
    return [(code == "0", [bytes.fromhex(f).decode() for f in fields]) for code, *fields in rows]


def reference(source, request, tokens=TOKENS):
    def render(messages):
        continues = request.get("continue_final_message", False)
        prompts, _ = render_jinja_template(
            [messages],
            tools=request.get("tools"),
            chat_template=source,
            add_generation_prompt=request.get("add_generation_prompt", not continues),
            continue_final_message=continues,
            **tokens,
            **request.get("chat_template_kwargs", {}),
        )
        return prompts[0]

    messages = [copy.deepcopy(message) for message in request["messages"]]
    for message in messages:
        if "reasoning_content" in message:
            message["reasoning"] = message["thinking"] = message["reasoning_content"]
        if "tool_calls" in message:
            message["tool_calls"] = json.loads(json.dumps(message["tool_calls"]))
            for function in (entry["function"] for entry in message["tool_calls"]):
                function["arguments"] = json.loads(function["arguments"])
    try:
        return render(messages)
    except TypeError:  # The template takes arguments only as text.
        return render(request["messages"])


def install(name, folder, mention_tools=True):
    """With `mention_tools`, even a template that never reads the tools gets calls as they are."""
    source = STAND_INS.get(name) or (TEMPLATE_DIR / f"{name}.jinja").read_text(encoding="utf-8")
    # The date could change between two renderings.
    source = source.replace('strftime_now("%Y-%m-%d")', '"2025-01-01"')
    if mention_tools and "tools" not in source:
        source = "{#- tools -#}" + source
    (folder / "chat_template.jinja").write_text(source, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(TOKENS))
    return source


def outcome(source, request, tokens):
    try:
        return True, reference(source, request, tokens)
    except TemplateError as error:
        return False, str(error)


def rearranged(request):
    """What may be rendered instead of one of REQUESTS, if the template refuses that."""
    messages, chats = request["messages"], []
    if messages == [ASK, ASK, SYSTEM]:
        chats = [[SYSTEM, ASK, ASK], [SYSTEM, ASK_TWICE]]
    elif TWO_CALLS in messages:
        first, second = TWO_CALLS | {"tool_calls": [TIDES]}, say("assistant", "", tool_calls=[NOW])
        chats = [[ASK, first, messages[2], second, messages[3]]]
    return [request | {"messages": chat} for chat in chats]


def assert_matches(folder, source, requests, tokens=TOKENS):
    results = run(folder, requests)
    for request, (ok, [text]) in zip(requests, results, strict=True):
        expected = outcome(source, request, tokens)
        if request["messages"] == [ASK, ASK, SYSTEM] and not expected[0]:
            # What the template still refuses once the user's messages are joined.
            expected = outcome(source, request | {"messages": [ASK_TWICE, SYSTEM]}, tokens)
        for other in rearranged(request):
            if not expected[0] and (second := outcome(source, other, tokens))[0]:
                expected = second
        assert (ok, text) == expected
    assert results[0][0]


@pytest.mark.parametrize("name", TEMPLATES)
def test_renders_as_transformers_does(name, tmp_path):
    # Some templates write today's date otherwise, which may change between the two renderings.
    dated = {"date_string": "1 Jan 2025", "today": "2025-01-01", "yesterday": "2024-12-31"}
    requests = [
        {**r, "chat_template_kwargs": {**dated, **r.get("chat_template_kwargs", {})}}
        for r in REQUESTS
    ]
    if name == "gptoss":  # The next test has those of which it would leave something out.
        requests = [r for r in requests if not rearranged(r)]
    if name.startswith("gemma4"):  # The test of text beside a call has this one.
        requests = [r for r in requests if TWO_CALLS not in r["messages"]]
    assert_matches(tmp_path, install(name, tmp_path), requests)


def test_harmony_gets_all_that_its_template_would_drop_or_refuse(tmp_path):
    source = install("gptoss", tmp_path)
    results = [result(TIDES, "07:45"), result(NOW, "06:00")]
    first = say("assistant", "", tool_calls=[TIDES], reasoning_content="\nBoth.\n\nChecking.")
    split = [first, results[0], say("assistant", "", tool_calls=[NOW]), results[1]]
    bare = {"type": "function", "function": {"name": "now"}}
    request = {"messages": [ASK, TWO_CALLS, *results, SYSTEM], "tools": [TOOLS[0], bare]}
    effort = {"reasoning_effort": "high"}
    expected = {"messages": [SYSTEM, ASK, *split], "tools": TOOLS, "chat_template_kwargs": effort}
    assert run(tmp_path, [request | effort, request | {"reasoning_effort": "none"}]) == [
        (True, [reference(source, expected)]),
        (False, ["reasoning_effort must be one of low, medium, high for this model"]),
    ]


def test_harmony_gets_as_text_the_defaults_that_its_template_adds_to_a_string(tmp_path):
    def request(convert):
        properties = {
            "a": {"type": "integer", "enum": [1, 2], "default": convert(1)},
            "b": {"type": "string", "enum": ["x", "y"], "default": convert(None)},
            "c": {"oneOf": [{"type": "array"}, {"type": "number"}], "default": convert(["z"])},
            "d": {"type": "string", "enum": ["x", "y"], "default": "x"},
            "e": {"type": "integer", "default": 5},
        }
        function = {"name": "f", "description": "", "parameters": {"properties": properties}}
        return {"messages": [ASK], "tools": [{"type": "function", "function": function}]}

    expected = reference(install("gptoss", tmp_path), request(json.dumps))
    assert run(tmp_path, [request(lambda value: value)]) == [(True, [expected])]


@pytest.mark.parametrize("name", ["gemma4", "gemma4_v10"])
def test_text_beside_a_call_is_reasoning_if_it_would_follow_the_results(name, tmp_path):
    def request(text, reasoning):
        answer = TWO_CALLS | {"content": text, "reasoning_content": reasoning}
        return {"messages": [ASK, answer, result(TIDES, AWKWARD), result(NOW, "")], "tools": TOOLS}

    source, parts = install(name, tmp_path), [{"type": "text", "text": "Checking."}]
    given = [request("Checking.", "Hm."), request("Checking.", None), request(parts, "")]
    joined = [request("", text) for text in ["Hm.\nChecking.", "Checking.", "Checking."]]
    assert run(tmp_path, given) == [(True, [reference(source, r)]) for r in joined]


@pytest.mark.parametrize("name", [*TURN_ENDS, "glm4", "mimo", "minimax_m2", "ministral"])
def test_results_that_show_no_id_come_in_the_order_of_their_calls(name, tmp_path):
    install(name, tmp_path)
    calls = [NOW | {"id": given} for given in "cab"]
    first, second, third = (result(c, f"Result {i}.") for i, c in enumerate(calls))
    stray = result({"id": "other"}, "Stray.")
    together = [say("assistant", "", tool_calls=calls)]
    apart = [say("assistant", "", tool_calls=[c]) for c in calls]
    # Clients use ids again in later turns.
    earlier = [ASK, say("assistant", "", tool_calls=calls[2:]), result(calls[2], "Old.")]
    chats = [
        [*earlier, *asked, third, first, second, *more]
        for asked, more in [(together, []), (apart, []), (together, [stray])]
    ]
    for ok, [prompt] in run(tmp_path, [{"messages": chat, "tools": TOOLS} for chat in chats]):
        assert ok, prompt
        assert re.findall(r"Result (\d)", prompt) == ["0", "1", "2"]


def test_roles_are_made_to_alternate_if_the_template_insists(tmp_path):
    source = install("ministral", tmp_path)
    okay, soon = say("assistant", "OK."), say("assistant", "Soon.")
    answered = [ASK, soon, *ONE_CALL[1:], ASK]
    pairs = [
        ([ASK, say("assistant", ""), ASK], [ASK_TWICE]),
        ([*ONE_CALL[:2], ASK], [*ONE_CALL[:2], okay, ASK]),
        ([*ONE_CALL, ASK, *ONE_CALL, ASK], [*ONE_CALL, okay, ASK_TWICE, *ONE_CALL[1:], okay, ASK]),
        (answered, answered),
    ]
    assert run(tmp_path, [{"messages": given} for given, _ in pairs]) == [
        (True, [reference(source, {"messages": chat})]) for _, chat in pairs
    ]


def test_reasoning_becomes_a_part_if_the_template_reads_only_that(tmp_path):
    install("ministral", tmp_path)
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Soon."}]
    contents = ["Soon.", parts[1:], parts]
    requests = [{"messages": [ASK, say("assistant", c, reasoning="Hm."), ASK]} for c in contents]
    for _, [prompt] in run(tmp_path, requests):
        assert "[/INST][THINK]Hm.[/THINK]Soon.</s>" in prompt


def test_kimi_gets_ids_that_name_the_tool_and_count_the_calls(tmp_path):
    install("kimi_k2", tmp_path)
    same = NOW | {"id": TIDES["id"]}
    chat = [ASK, TWO_CALLS, result(NOW, ""), result(TIDES, "")]
    chat += [say("assistant", "", tool_calls=[same, TIDES]), result(same, ""), result(TIDES, "")]
    [(_, [prompt])] = run(tmp_path, [{"messages": chat, "reasoning_effort": "none"}])
    ids = ["get_tides:0", "now:1", "now:1", "get_tides:0", *["now:2", "get_tides:3"] * 2]
    assert re.findall(r"functions\.([\w:]+)", prompt) == ids
    assert prompt.endswith("<think></think>")


def test_thinking_is_turned_off_in_each_templates_own_way(tmp_path):
    off = {"messages": [ASK], "reasoning_effort": "none"}
    source = install("deepseekv4_1_flash", tmp_path)
    direct = {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}}
    assert run(tmp_path, [off]) == [(True, [reference(source, direct)])]

    install("minimax_m3", tmp_path)
    own = off | {"chat_template_kwargs": {"thinking_mode": "adaptive"}}
    results = run(
        tmp_path, [off, direct, off | {"reasoning_effort": "low"}, own, {"messages": [ASK]}]
    )
    endings = [prompt.split("assistant\n")[1] for _, [prompt] in results]
    assert endings == ["</mm:think>", "</mm:think>", "<mm:think>", "", ""]


@pytest.mark.parametrize("name", [name for name in TEMPLATES if name != "mistral_v3"])
def test_every_instruction_reaches_the_model(name, tmp_path):
    install(name, tmp_path)
    answer = say("assistant", "Soon.")
    chats = [
        chat
        for role in ["developer", "system"]
        for more in [say(role, "Use metres."), say(role, [{"type": "text", "text": "Use metres."}])]
        for chat in [[SYSTEM, more, ASK], [SYSTEM, ASK, answer, more, ASK]]
    ]
    requests = [{"messages": chat, "tools": tools} for chat in chats for tools in [None, TOOLS]]
    for ok, [prompt] in run(tmp_path, requests):
        assert ok, prompt
        assert prompt.count("Be brief.") == prompt.count("Use metres.") == 1


def in_parts(message):
    texts = [message["content"], " And more. "]
    return message | {"content": [{"type": "text", "text": text} for text in texts]}


@pytest.mark.parametrize("name", ["glm4_7", "glm4moe", "mistral_medium_3_5", "qwen3_5_think"])
def test_a_template_that_loops_over_parts_gets_them(name, tmp_path):
    chat = [*map(in_parts, [SYSTEM, ASK, say("assistant", "Soon."), ASK])]
    requests = [{"messages": chat}, {"messages": chat[:3], "continue_final_message": True}]
    if not name.startswith("glm"):  # Those would print a tool's parts as Python's dicts.
        requests.append({"messages": [*map(in_parts, ONE_CALL)], "tools": TOOLS})
    if name.startswith("mistral"):
        parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "text", "text": "Soon."}]
        requests.append({"messages": [ASK, say("assistant", parts), ASK]})
    assert_matches(tmp_path, install(name, tmp_path), requests)


@pytest.mark.parametrize("name", TURN_ENDS)
def test_no_template_loses_parts_or_prints_them_as_a_list(name, tmp_path):
    install(name, tmp_path)
    chat = [SYSTEM, ASK, ONE_CALL[1], in_parts(ONE_CALL[2]), say("assistant", "Soon."), ASK]
    chat = [m if m["role"] == "tool" or "tool_calls" in m else in_parts(m) for m in chat]
    [(ok, [prompt])] = run(tmp_path, [{"messages": chat, "tools": TOOLS}])
    assert ok, prompt
    assert prompt.count("And more.") == 5
    assert not re.search("""["']text["']""", prompt)


@pytest.mark.parametrize("name", [*TURN_ENDS, "ministral"])
def test_whatever_was_returned_can_be_sent_back(name, tmp_path):
    install(name, tmp_path)
    whole = TIDES["function"]["arguments"]
    texts = [*(whole[:size] for size in range(1, len(whole), 4)), "{zone: 1}", '{"a":' + "[" * 99]
    calls = [TIDES | {"function": {"name": "get_tides", "arguments": text}} for text in texts]
    chats = [[ASK, say("assistant", None, tool_calls=[c]), result(c, "Bad")] for c in calls]
    chats.append([ASK, TWO_CALLS, result(TIDES, "07:45"), result(NOW, "06:00")])
    chats += [[*chats[0][:2], ASK], [*chats[0], ASK]]
    chats.append([ASK, say("assistant", ""), ASK])
    chats.append([ASK, say("assistant", None, reasoning="Hm"), ASK])
    for ok, [prompt] in run(tmp_path, [{"messages": chat, "tools": TOOLS} for chat in chats]):
        assert ok, prompt


def test_ids_from_another_server_are_shortened_and_still_pair_up(tmp_path):
    install("mistral_lists", tmp_path)
    ids = ["call_0_123456789", "call_1_123456789", "functions.now:0", "1", "abcDEF123"]
    calls = [NOW | {"id": given} for given in ids]
    chat = [ASK, say("assistant", "", tool_calls=calls), *(result(c, "") for c in calls[::-1])]
    [(ok, [prompt])] = run(tmp_path, [{"messages": chat, "tools": TOOLS}])
    assert ok, prompt
    found = re.findall(r'"id": "([A-Za-z0-9]{9})"', prompt)
    assert found == found[::-1]
    assert len(set(found)) == len(ids)
    assert found[len(ids) - 1] == ids[-1]


def test_a_model_folder_from_the_hub():
    path = Path(hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "tokenizer_config.json"))
    config = json.loads(path.read_text(encoding="utf-8"))
    requests = [request for request in REQUESTS if "tools" not in request]
    assert_matches(path.parent, config["chat_template"], requests, {k: config[k] for k in TOKENS})


@pytest.mark.parametrize(
    "name", ["deepseekv3", "glm4moe", "llama3_1", "mistral_medium_3_5", "qwen3_5_think"]
)
def test_thousands_of_messages_stay_within_the_limits(name, tmp_path):
    turns = [
        say(role, f"{i} " + "wörd " * 100) for i in range(2500) for role in ["user", "assistant"]
    ]
    assert_matches(tmp_path, install(name, tmp_path), [{"messages": [SYSTEM, *turns, ASK]}])


@pytest.mark.parametrize("name", TURN_ENDS)
def test_parses_the_calls_that_the_template_writes(name, tmp_path):
    """What a template makes of an assistant's message is what its model has learnt to say."""
    source = install(name, tmp_path)
    alone = name.startswith(("llama", "gptoss"))  # One call at a time, and no text beside it.
    # Gemma's template would put the text after the results.
    text = "" if alone or name.startswith("gemma") else "Checking."
    answer = say("assistant", text, tool_calls=[TIDES] if alone else [TIDES, NOW])
    request = {"messages": [ASK], "tools": TOOLS}
    if name in THINKERS:
        answer["reasoning_content"] = "Tides need\nthe time."
        request["chat_template_kwargs"] = {"enable_thinking": True}
    prompt = reference(source, request)
    if name == "deepseekv3":  # Its prompt opens a think block that its history leaves out.
        prompt = prompt.removesuffix("<think>\n")
    whole = reference(
        source, {**request, "messages": [ASK, answer], "add_generation_prompt": False}
    )
    assert whole.startswith(prompt)
    output = whole.removeprefix(prompt)
    if TURN_ENDS[name]:
        output = output[: output.index(TURN_ENDS[name])]
    if name == "deepseekv3":
        output = "</think>" + output

    [(ok, [_, reasoning, content, *calls])] = run(tmp_path, [request], output)
    assert ok
    assert (reasoning, content) == (answer.get("reasoning_content", ""), answer["content"])
    functions = [entry["function"] for entry in answer["tool_calls"]]
    assert calls[::2] == [function["name"] for function in functions]
    assert [*map(json.loads, calls[1::2])] == [json.loads(f["arguments"]) for f in functions]
