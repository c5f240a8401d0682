"""A request with `resume` yields just what its stream had still to deliver."""

import grpc
import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families
from tokenizers import Tokenizer

from tests.support.processes import PATIENCE_S, Server
from tests.support.rpc import Rpc

Code = grpc.StatusCode
CONTEXT = 48
EOS = 2
PLAIN = {"prompt": {"text": "Once upon a time"}, "max_tokens": 8, "ignore_eos": True}


@pytest.fixture(scope="module")
def server(tiny_model):
    flags = ["--load-format", "dummy", "--threads", 1, "--max-model-len", CONTEXT, "--seed", 1]
    with Server(tiny_model, *flags) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def rpc(server):
    with Rpc(server.grpc_address) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer.from_file(str(tiny_model / "tokenizer.json"))


def resume_after(messages):
    choices = {}
    for message in messages:
        choice = choices.setdefault(message["index"], {"index": message["index"], "token_ids": []})
        choice["token_ids"] += message["token_ids"]
        choice["finished"] = "usage" in message
    kept = ["seed", "prompt_hash", "weight_version", "adapter_version"]
    return {"choices": list(choices.values())} | {key: messages[0][key] for key in kept}


def by_choice(messages):
    """Without what depends on the run: the order between choices, and hits in the cache."""
    for message in messages:
        if usage := message.get("usage"):
            assert usage["cached_tokens"] <= usage["prompt_tokens"]
            usage["cached_tokens"] = 0
    return sorted(messages, key=lambda message: message["index"])


def check_every_cut(rpc, request):
    whole = rpc.generate(**request)
    for cut in range(1, len(whole) + 1):
        rest = rpc.generate(**request, resume=resume_after(whole[:cut]))
        assert by_choice(rest) == by_choice(whole[cut:]), f"after {cut} messages"
    return whole


def only(ids):
    return {"logit_bias": dict.fromkeys(map(str, ids), 100)}


def test_unseeded_choices_with_penalties_and_scores(rpc):
    penalties = {"repetition_penalty": 1.02, "presence_penalty": 1, "frequency_penalty": 1}
    scores = {"logprobs": 2, "prompt_logprobs": 1, "return_prompt_token_ids": True}
    sampling = only(range(1000, 1004)) | penalties
    whole = check_every_cut(rpc, PLAIN | scores | {"sampling": sampling, "n": 3, "max_tokens": 6})
    assert sum(bool(message["prompt_logprobs"]) for message in whole) == 3


def test_half_characters_and_half_stop_strings(rpc, tokenizer):
    # In this vocabulary's spelling, the two bytes of "é", and a letter.
    ids = [tokenizer.token_to_id(piece) for piece in ["Ã", "©", "a"]]
    sampling = only(ids) | {"seed": 3, "temperature": 3}
    request = PLAIN | {"sampling": sampling, "stop": ["éa"], "min_tokens": 6, "max_tokens": 24}
    whole = check_every_cut(rpc, request | {"n": 2})
    assert any(message["text"] == "" for message in whole if "usage" not in message)
    assert any(message.get("stop_string") == "éa" for message in whole)


def test_min_tokens_counts_the_old_ones(rpc):
    request = PLAIN | {"sampling": only([EOS]), "min_tokens": 4, "ignore_eos": False}
    assert check_every_cut(rpc, request)[-1]["usage"]["completion_tokens"] == 5


def test_without_max_tokens_it_ends_with_the_context(rpc):
    prompt = {"token_ids": {"ids": list(range(1000, 1100))}}
    request = {"prompt": prompt, "truncate_prompt_tokens": 28, "ignore_eos": True}
    assert len(check_every_cut(rpc, request)) == CONTEXT - 28


def test_choices_that_only_score_the_prompt(rpc):
    assert len(check_every_cut(rpc, PLAIN | {"max_tokens": 0, "n": 2, "prompt_logprobs": 0})) == 2


def test_the_reported_seed_repeats_a_request(rpc):
    drawn = rpc.generate(**PLAIN)
    assert rpc.generate(**PLAIN, sampling={"seed": drawn[0]["seed"]}) == drawn
    assert rpc.generate(**PLAIN)[0]["seed"] != drawn[0]["seed"]


def test_only_an_accepted_request_gets_the_header(rpc):
    accepted = rpc.start("Inference/Generate", PLAIN)
    assert "anyshard-accepted" in dict(accepted.initial_metadata())
    assert len(list(accepted)) == 8
    refused = rpc.start("Inference/Generate", PLAIN | {"max_tokens": CONTEXT})
    assert "anyshard-accepted" not in dict(refused.initial_metadata())
    assert refused.code() == Code.INVALID_ARGUMENT


def test_old_tokens_are_not_counted_again(rpc, server):
    def counts():
        text = httpx.get(f"{server.url}/metrics", timeout=PATIENCE_S, trust_env=False).text
        families = text_string_to_metric_families(text)
        samples = {s.name: s.value for f in families for s in f.samples}
        return tuple(samples[f"anyshard_{kind}_tokens_total"] for kind in ["prompt", "generation"])

    resume = resume_after(rpc.generate(**PLAIN)[:5])
    prompt, generated = counts()
    rpc.generate(**PLAIN, resume=resume, request_id="again")
    assert counts() == (prompt, generated + 3)
    server.await_log(r"again.*completion_tokens=3 resumed_tokens=5")


def tokens(*ids, index=0):
    return {"choices": [{"index": index, "token_ids": list(ids)}]}


@pytest.mark.parametrize(
    ("changes", "resume", "code", "words"),
    [
        ({}, tokens(5, index=1), Code.INVALID_ARGUMENT, "n is 1"),
        ({}, tokens(5, index=-1), Code.INVALID_ARGUMENT, "choice -1"),
        ({}, {"choices": [{"finished": True}] * 2}, Code.INVALID_ARGUMENT, "twice"),
        ({}, tokens(), Code.INVALID_ARGUMENT, "no tokens"),
        ({}, tokens(-1), Code.INVALID_ARGUMENT, "-1"),
        ({}, tokens(49152), Code.INVALID_ARGUMENT, "49152"),
        ({}, tokens(*[5] * 8), Code.INVALID_ARGUMENT, "max_tokens is 8"),
        ({"max_tokens": None}, tokens(*[5] * 40_000), Code.INVALID_ARGUMENT, "context"),
        ({"ignore_eos": False}, tokens(EOS), Code.INVALID_ARGUMENT, "stop token 2"),
        ({"stop": ["a"]}, tokens(81, 81), Code.INVALID_ARGUMENT, "stop string"),
        ({"sampling": {"seed": 1}}, {"seed": 2}, Code.INVALID_ARGUMENT, "seed"),
        ({}, {"weight_version": ""}, Code.INVALID_ARGUMENT, "weight_version"),
        ({}, {"adapter_version": "a" * 5000}, Code.INVALID_ARGUMENT, "adapter_version"),
        ({"max_tokens": None}, tokens(*[5] * 60), Code.FAILED_PRECONDITION, "--max-model-len"),
        ({"prompt": {"text": "Once upon a day"}}, {}, Code.FAILED_PRECONDITION, "prompt"),
        ({"model": "gone"}, {}, Code.FAILED_PRECONDITION, "gone does not exist"),
        ({}, {"weight_version": "older"}, Code.FAILED_PRECONDITION, "older"),
        ({}, {"weight_version": "older", "choices": []}, Code.FAILED_PRECONDITION, "older"),
        ({}, {"adapter_version": "older"}, Code.FAILED_PRECONDITION, "resume"),
    ],
)
def test_refusals(rpc, changes, resume, code, words):
    honest = resume_after(rpc.generate(**PLAIN)[:2])
    with pytest.raises(grpc.RpcError) as error:
        rpc.generate(**PLAIN | changes, resume=honest | resume)
    assert error.value.code() == code, error.value.details()
    assert words in error.value.details()
