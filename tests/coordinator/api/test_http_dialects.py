"""Requests as other servers take them: their names for fields, and their loose types."""

import json
import shutil

import pydantic
import pytest

from tests.support.http_client import web_client
from tests.support.processes import Server

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
MESSAGES = [{"role": "user", "content": "Hi"}]
BASE = {"prompt": "a", "messages": MESSAGES, "return_token_ids": True}


def answer(web, path, fields):
    reply = web.post(path, json=BASE | fields)
    return reply.json()["choices"] if reply.status_code == 200 else reply.status_code


HOT = {"temperature": 1000, "max_tokens": 4}


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("common", "theirs", "ours"),
    [
        ({}, {"max_new_tokens": 3}, {"max_tokens": 3}),
        ({}, {"n_predict": 3, "max_tokens": 3}, {"max_tokens": 3}),
        ({}, {"stop_sequences": ["cities"], "stop": []}, {"stop": "cities"}),
        ({"stop": "cities"}, {"min_new_tokens": 5}, {"min_tokens": 5}),
        ({}, {"max_gen_len": "3", "max_completion_tokens": 3}, {"max_tokens": 3}),
        ({}, {"generation_config": {"max_new_tokens": 3}}, {"max_tokens": 3}),
        ({}, {"stop_sequences": ["cities"], "stop": "cities"}, {"stop": "cities"}),
        ({}, {"num_return_sequences": 2}, {"n": 2}),
        ({}, {"max_tokens": 9, "extra_body": {"max_tokens": 3}}, {"max_tokens": 3}),
        ({}, {"extra_body": {"options": {"num_predict": 3}}}, {"max_tokens": 3}),
        (HOT, {"random_seed": 7}, {"seed": 7}),
        (HOT, {"do_sample": False}, {"temperature": 0}),
    ],
)
def test_another_name_means_the_same(web, path, common, theirs, ours):
    common = {"temperature": 0} | common
    expected = answer(web, path, common | ours)
    assert answer(web, path, common | theirs) == expected != answer(web, path, common)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"max_new_tokens": 3, "max_tokens": 4}, "max_new_tokens means max_tokens"),
        ({"max_new_tokens": 3, "max_completion_tokens": 4}, "means max_completion_tokens"),
        ({"enable_thinking": True, "thinking": {"type": "disabled"}}, "contradicts"),
        ({"thinking": {"type": "enabled", "budget_tokens": 99}}, "thinking.budget_tokens"),
        ({"thinking": {"type": "sometimes"}}, "thinking.type"),
        ({"extra_body": {"stop_regex": "a+"}}, "stop_regex"),
        ({"extra_body": {"image_data": "x"}}, "image_data"),
        ({"extra_body": '{"max_tokens": 3}'}, "extra_body"),
        ({"system": "Be brief."}, "role system"),
        ({"num_beams": 2}, "num_beams"),
    ],
)
def test_what_cannot_be_honoured_is_refused(web, fields, words):
    reply = web.post(CHAT, json=BASE | fields)
    assert (reply.status_code, words in reply.text) == (400, True)


@pytest.fixture(scope="module")
def revealing(scripted_model, tmp_path_factory):
    """Its template writes what it is given, and it generates 3 tokens by default."""
    folder = shutil.copytree(scripted_model, tmp_path_factory.mktemp("revealing") / "model")
    names = ["enable_thinking", "thinking", "reasoning_effort", "extra", "add_generation_prompt"]
    shown = ", ".join(f"{name} | default(none)" for name in names)
    (folder / "chat_template.jinja").write_text(f"{{{{ [{shown}] | tojson }}}}")
    (folder / "generation_config.json").write_text('{"max_new_tokens": 3}')
    with Server(folder, "--threads", 1) as server, web_client(server.ready()) as web:
        yield web


NESTED = {"z": '}\\",:', "a": [{"extra_body": 1}]}
NUMBERS = {"z": 2**64 - 1, "y": -(10**30), "b": 1.0, "a": 1e-7}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, [None, None, None, None, True]),
        ({"enable_thinking": False}, [False, False, None, None, True]),
        ({"thinking": {"type": "disabled"}}, [False, False, None, None, True]),
        ({"thinking": {"type": "enabled"}}, [True, True, None, None, True]),
        ({"reasoning": {"effort": "none"}}, [False, False, "none", None, True]),
        ({"reasoning": {"effort": "low"}}, [True, True, "low", None, True]),
        ({"reasoning": {"enabled": False}}, [False, False, None, None, True]),
        (
            {"think": True, "chat_template_kwargs": {"thinking": False}},
            [False, False, None, None, True],
        ),
        (
            {"x": NESTED, "extra_body": {"chat_template_kwargs": {"extra": NESTED}, "think": 0}},
            [False, False, None, NESTED, True],
        ),
        (
            {"extra_body": {"chat_template_kwargs": {"extra": NUMBERS}}, "think": True},
            [True, True, None, NUMBERS, True],
        ),
        ({"add_generation_prompt": "false"}, [None, None, None, None, False]),
    ],
)
def test_what_reaches_the_template(revealing, fields, expected):
    body = "\ufeff" + json.dumps(BASE | fields, indent=1) + "\n"
    tokens = revealing.post(CHAT, content=body).json()["prompt_token_ids"]
    prompt = revealing.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert prompt == json.dumps(expected)


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
def test_the_models_max_new_tokens_is_a_default_and_no_limit(revealing, path):
    for fields, count in [({}, 3), ({"max_tokens": 5}, 5)]:
        [choice] = answer(revealing, path, {"temperature": 0} | fields)
        assert (len(choice["token_ids"]), choice["finish_reason"]) == (count, "length")


SPELLINGS = [0, 1, 2, 1.0, 0.5, True, False, "1", " 2 ", "1.0", "0.7", "1e0", "", "a", [], {}]
SPELLINGS += ["true", "False", "yes", "on", "off", "t", "n"]


@pytest.mark.parametrize(
    ("path", "field", "kind"),
    [
        (COMPLETIONS, "top_p", float),
        (COMPLETIONS, "seed", int),
        (COMPLETIONS, "max_tokens", int),
        (COMPLETIONS, "echo", bool),
        (CHAT, "logprobs", bool),
    ],
)
def test_types_are_as_loose_as_pydantics(web, path, field, kind):
    def outcome(value):
        return answer(web, path, HOT | {"seed": 5, field: value})

    for spelling in SPELLINGS:
        try:
            expected = outcome(pydantic.TypeAdapter(kind).validate_python(spelling))
        except pydantic.ValidationError:
            if (spelling, kind) == ("1e0", int):
                continue  # It is a whole number all the same.
            expected = 400
        assert outcome(spelling) == expected, spelling


def test_a_seed_in_a_string_keeps_all_its_bits(web):
    seed = 2**63 + 1
    text, number, other = (
        answer(web, COMPLETIONS, HOT | {"seed": one}) for one in [str(seed), seed, seed + 1]
    )
    assert text == number != other


def test_the_model_called_default(web):
    assert web.post(CHAT, json=BASE | {"model": "default"}).json()["model"] == "scripted"
