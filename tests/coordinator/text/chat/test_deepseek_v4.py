"""Compares the built-in templates of DeepSeek V4 and V4.1 with their makers' deepseek-recipe."""

import json
import random

import deepseek_recipe as recipe
import pytest

from tests.coordinator.text.chat.test_chat_templates import (
    ARGUMENTS,
    ASK,
    AWKWARD,
    NOW,
    PROPERTIES,
    call,
    in_parts,
    result,
    run,
    say,
)

MODELS = {
    "deepseek_v4": ("DeepSeek-V4-Pro", recipe.DeepseekV4Encoding),
    "deepseek_v41": ("DeepSeek-V4.1-Flash", recipe.DeepseekV41Encoding),
}
EFFORTS = [None, "none", "minimal", "low", "medium", "high", "xhigh", "ultra", "max"]
# For V4, that package writes 1e-7 where the checkpoint's own encoder writes 1e-07.
TIDES = call("get_tides", ARGUMENTS | {"items": [2.5, None]})
# It takes no integer past 64 bits.
SCHEMA = {"type": "object", "properties": PROPERTIES | {"days": {"multipleOf": 1.0}}}
FUNCTIONS = [
    {"parameters": SCHEMA, "name": "get_tides", "description": AWKWARD},
    {"strict": False, "name": "now"},
]
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


def random_chat(rng):
    def text(message):
        return in_parts(message) if rng.random() < 0.2 else message

    chat = []
    for role in rng.choices(["system", "user", "user", "assistant", "calls"], k=rng.randint(1, 7)):
        content = rng.choice([AWKWARD, f"Text {len(chat)}."])
        reasoning = rng.choice([{}, {"reasoning_content": "\nHm. "}])
        if role != "calls":
            chat.append(text(say(role, content, **(reasoning if role == "assistant" else {}))))
            continue
        # For V4, that package sorts calls by id, where the checkpoint's encoder keeps their order.
        chosen = rng.sample([TIDES, NOW], rng.randint(1, 2))
        calls = [c | {"id": f"call_{len(chat)}_{i}"} for i, c in enumerate(chosen)]
        chat.append(say("assistant", rng.choice(["", content]), tool_calls=calls, **reasoning))
        chat += [text(result(c, f"Result of {c['id']}")) for c in rng.sample(calls, len(calls))]
    return chat


@pytest.fixture(params=MODELS)
def model_type(request, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"model_type": request.param}))
    return request.param


def test_prompts_are_those_of_the_makers_encoder(model_type, tmp_path):
    rng, (model, encoding) = random.Random(0), MODELS[model_type]
    offers = [
        {},
        {"tools": TOOLS},
        {"tools": TOOLS[1:]},
        {"tools": TOOLS, "tool_choice": "none"},
    ]
    requests = [
        {
            "messages": random_chat(rng),
            "reasoning_effort": rng.choice(EFFORTS),
            **rng.choice(offers),
        }
        for _ in range(200)
    ]
    for request, rendered in zip(requests, run(tmp_path, requests), strict=True):
        theirs = recipe.ChatCompletionRequest({"model": model, **request})
        conversation = theirs.convert(recipe.ConversionOptions()).conversation
        assert rendered == (True, [encoding().render_conversation(conversation).prompt]), request


def test_options_that_only_the_checkpoints_encoder_has(model_type, tmp_path):
    answer = say("assistant", "Soon.", reasoning_content="Hm.")
    kept, direct, continued, wrong, budget = run(
        tmp_path,
        [
            {"messages": [ASK, answer, ASK], "chat_template_kwargs": {"drop_thinking": False}},
            {"messages": [ASK], "chat_template_kwargs": {"enable_thinking": False}},
            {"messages": [ASK, answer], "continue_final_message": True},
            {"messages": [ASK], "reasoning_effort": "great"},
            {"messages": [ASK], "chat_template_kwargs": {"reasoning_effort": 30}},
        ],
    )
    assert "<think>Hm.</think>Soon." in kept[1][0]
    assert direct[1][0].endswith("<｜Assistant｜></think>")
    assert continued[1][0].endswith("<｜Assistant｜><think>Hm.</think>Soon.")
    assert not wrong[0]
    assert wrong[1][0].startswith("reasoning_effort must be one of none, minimal")
    assert budget[0] == ("Effort: 30 " in budget[1][0]) == (model_type == "deepseek_v41")
