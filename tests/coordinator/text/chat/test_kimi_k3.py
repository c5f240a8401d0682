"""Kimi K3 has no chat template of its own, so it gets the built-in one."""

import base64
import hashlib
import re

import pytest
import tiktoken

from tests.coordinator.text.chat.test_chat_templates import (
    ASK,
    NOW,
    REQUESTS,
    SYSTEM,
    TIDES,
    TOOLS,
    TWO_CALLS,
    call,
    drive,
    in_parts,
    result,
    run,
    say,
)
from tests.coordinator.text.tokenizer.test_tiktoken import write
from tests.coordinator.text.tokenizer.test_tokenizer import KIMI

ODD = call("a&b", {'"k"': None, "-i": {"b": [True]}, "": 2**70})
SCHEMA = {
    "type": "json_schema",
    "json_schema": {"schema": {"type": "object", "required": [], "additionalProperties": False}},
}
MORE = [
    {"messages": [ASK, TWO_CALLS, result(NOW, "06:00"), result(TIDES, "07:45"), ASK]},
    {"messages": [ASK, say("assistant", "", tool_calls=[ODD], reasoning=" "), say("tool", "")]},
    {"messages": [in_parts(SYSTEM), in_parts(ASK) | {"name": 'A & "B"'}]},
    {"messages": [ASK], "chat_template_kwargs": {"thinking_effort": "low"}},
    {"messages": [ASK], "tools": TOOLS, "chat_template_kwargs": {"tool_choice": "required"}},
    {"messages": [ASK], "tools": TOOLS, "chat_template_kwargs": {"tool_choice": "none"}},
    {"messages": [ASK], "chat_template_kwargs": {"response_format": {"type": "json_object"}}},
    {"messages": [ASK], "chat_template_kwargs": {"response_format": SCHEMA}},
]
# The start of the SHA-256 of each prompt that Kimi-K3.jinja makes, which is llama.cpp's port of the
# makers' encoder, in llama-cpp-python 0.3.38. Without thinking, then with.
DIGESTS = [
    "c00df453 ef54d764 c00df453 c398bd46 f0e3a785 e450521a c643ab29 79396fa2 0f1740fa 42ee9005 "
    "be03ff68 3c215574 7bd524de 98fbce71 4d579af7 c00df453 258564b2 cafd55d1 a1592672 f60aa81a",
    "13942a54 6b5cdc73 13942a54 f90efc2e 3a22ec7f 6f3360ce 0b9ce4c0 12b0cc66 9e2c7f47 73e07089 "
    "dbdf9a4c fde301f6 5e7751bf 28afc15f 7cf64bb6 ebe4fe4a 29f8905e ff69f98e a4b91d38 cce7bca6",
]


def requests(thinking):
    return [
        r | {"chat_template_kwargs": r.get("chat_template_kwargs", {}) | {"thinking": thinking}}
        for r in REQUESTS + MORE
    ]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "kimi_k3"}')
    return tmp_path


@pytest.mark.parametrize("on", [False, True])
def test_prompts_are_those_of_another_implementation(folder, on):
    for (ok, [prompt]), digest in zip(run(folder, requests(on)), DIGESTS[on].split(), strict=True):
        assert ok, prompt
        assert hashlib.sha256(prompt.encode()).hexdigest().startswith(digest), prompt


def test_the_requests_own_fields_reach_the_template(folder):
    fields = [{"reasoning_effort": "low"}, {"reasoning_effort": "none"}, {"tool_choice": "none"}]
    variables = [{"thinking_effort": "low"}, {"thinking": False}, {"tool_choice": "none"}]
    ask = {"messages": [ASK], "tools": TOOLS}
    expected = run(folder, [ask | {"chat_template_kwargs": given} for given in variables])
    assert run(folder, [ask | given for given in fields]) == expected
    assert run(folder, [ask | {"reasoning_effort": "medium"}]) == [
        (False, ["reasoning_effort must be one of none, low, high, max for this model"])
    ]


def test_attributes_and_parts_are_tokenized_apart_as_the_makers_do_it(folder):
    tokens = [*(bytes([byte]) for byte in range(256)), b'="', b'="-', b"-i", b'_"', b"ab"]
    ranks = {token: rank for rank, token in enumerate(tokens)}
    names = ["<|end_of_msg|>", "<|open|>", "<|close|>", "<|sep|>"]
    special = {name: len(ranks) + i for i, name in enumerate(names)}
    write(
        folder,
        [f"{base64.b64encode(token).decode()} {rank}" for token, rank in ranks.items()],
        added_tokens_decoder={i: {"content": name} for name, i in special.items()},
        **dict.fromkeys(["bos_token", "eos_token", "pad_token"]),
    )
    encoding = tiktoken.Encoding("k3", pat_str=KIMI, mergeable_ranks=ranks, special_tokens=special)
    answer = say("assistant", "", tool_calls=[call("grep_", {"-i": "ab"})])
    parts = [{"type": "text", "text": text} for text in ["Xa", "bX"]]
    request = {"messages": [say("user", parts), answer], "reasoning_effort": "none"}

    [(_, [prompt])] = run(folder, [request])
    segments = re.split(r'(?<==")|(?=" |"<)|(?<=Xa)', prompt)
    expected = [i for text in segments for i in encoding.encode(text, allowed_special="all")]
    assert expected != encoding.encode(prompt, allowed_special="all")
    assert drive(folder, [(request, None)], encode=True) == [(True, [" ".join(map(str, expected))])]
