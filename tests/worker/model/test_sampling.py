"""Logprobs and penalties on a real model, against transformers and across layouts."""

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.processes import Server
from tests.support.rpc import Rpc

TEXT = "One fish, two fish, red fish, blue fish. One fish, two fish,"
REPETITION, FREQUENCY, PRESENCE = 1.2, 0.5, 0.3
# Both sides compute in F32, in different orders, through 30 layers.
TOLERANCE = 1e-3


def generate(rpc, prompt, **request):
    responses = rpc.generate(prompt={"token_ids": {"ids": prompt}}, ignore_eos=True, **request)
    return {
        field: [item for response in responses for item in response[field]]
        for field in ["token_ids", "logprobs", "prompt_logprobs"]
    }


def outputs_of(model, prompt, *layout):
    penalties = {
        "temperature": 0,
        "repetition_penalty": REPETITION,
        "frequency_penalty": FREQUENCY,
        "presence_penalty": PRESENCE,
    }
    samplings = {
        "penalized": penalties,
        "short_list": {"temperature": 1.5, "top_k": 20, "top_p": 0.95, "seed": 1},
        "searched": {"temperature": 1.5, "top_k": 500, "top_p": 0.9, "min_p": 1e-4, "seed": 2},
    }
    with (
        Server(model, "--dtype", "float32", *layout) as server,
        Rpc(server.ready().grpc_address) as rpc,
    ):
        outputs = {
            name: generate(
                rpc, prompt, sampling=sampling, max_tokens=24, logprobs=5, prompt_logprobs=5
            )
            for name, sampling in samplings.items()
        }
        outputs["rescored"] = generate(
            rpc, prompt + outputs["searched"]["token_ids"], max_tokens=0, prompt_logprobs=5
        )
    return outputs


@pytest.fixture(scope="module")
def prompt(real_model):
    return AutoTokenizer.from_pretrained(real_model).encode(TEXT)


@pytest.fixture(scope="module")
def outputs(real_model, prompt):
    return outputs_of(real_model, prompt, "--tp", 1)


@pytest.fixture(scope="module")
def logits_of(real_model):
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    model.requires_grad_(False)
    return lambda tokens: model(torch.tensor([tokens])).logits[0].double()


@pytest.mark.parametrize("name", ["penalized", "short_list", "searched"])
def test_logprobs_are_those_of_the_raw_logits(outputs, prompt, logits_of, name):
    output = outputs[name]
    tokens = prompt + output["token_ids"]
    scores = output["prompt_logprobs"] + output["logprobs"]
    rows = logits_of(tokens[:-1]).log_softmax(-1)
    for token, score, row in zip(tokens[1:], scores, rows, strict=True):
        assert score["token"]["token_id"] == token
        assert [entry["rank"] for entry in score["top"]] == [1, 2, 3, 4, 5]
        ranked = row.sort(descending=True).values
        for entry in [score["token"], *score["top"]]:
            logprob = pytest.approx(entry["logprob"], abs=TOLERANCE)
            assert row[entry["token_id"]].item() == logprob
            assert ranked[entry["rank"] - 1].item() == logprob


def test_penalized_greedy_output(outputs, prompt, logits_of):
    tokens = outputs["penalized"]["token_ids"]
    rows = logits_of(prompt + tokens[:-1])[len(prompt) - 1 :]
    assert rows.argmax(-1).tolist() != tokens, "the penalties should matter for this prompt"
    for step, row in enumerate(rows):
        seen = list({*prompt, *tokens[:step]})
        row[seen] = torch.where(row[seen] < 0, row[seen] * REPETITION, row[seen] / REPETITION)
        for token in set(tokens[:step]):
            row[token] -= FREQUENCY * tokens[:step].count(token) + PRESENCE
    assert rows.argmax(-1).tolist() == tokens


def test_drawn_tokens_score_the_same_as_a_prompt(outputs):
    drawn = outputs["searched"]
    assert outputs["rescored"]["prompt_logprobs"] == drawn["prompt_logprobs"] + drawn["logprobs"]


@pytest.mark.parametrize("layout", [("--tp", 3), ("--tp", "1,2", "--max-num-batched-tokens", 7)])
def test_every_layout_gives_the_same_bits(real_model, prompt, outputs, layout):
    assert outputs_of(real_model, prompt, *layout) == outputs
