"""The openai package against a real model, with transformers for the expected values."""

import openai
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.support.http_client import openai_client, web_client
from tests.support.processes import Server

PROMPT = "The capital of France is"
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "smol", "temperature": 0}
TOLERANCE = 1e-3  # F32 sums in another order.


@pytest.fixture(scope="module")
def server(real_model):
    flags = ["--served-model-name", "smol,org/alias", "--dtype", "float32", "--threads", 1]
    with Server(real_model, *flags, "--tp", 2, "--max-model-len", 512) as server:
        yield server.ready()


@pytest.fixture(scope="module")
def client(server):
    with openai_client(server) as client:
        yield client


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return AutoTokenizer.from_pretrained(real_model)


@pytest.fixture(scope="module")
def reference(real_model):
    """Gives the log probabilities that follow each of some token ids."""
    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained(real_model, dtype=torch.float32)
    return torch.no_grad()(lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1))


def chat_ids(tokenizer):
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_dict=False)


def test_a_completion_is_the_greedy_one(client, tokenizer, reference):
    reply = client.completions.create(
        prompt=PROMPT, extra_body={"return_token_ids": True, "ignore_eos": True}, **GREEDY
    )
    [choice] = reply.choices
    prompt = tokenizer.encode(PROMPT)
    assert choice.prompt_token_ids == prompt
    likeliest = reference(prompt + choice.token_ids).argmax(-1)
    assert choice.token_ids == likeliest[len(prompt) - 1 : -1].tolist()
    assert choice.text == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert (reply.object, reply.model) == ("text_completion", "smol")
    assert choice.finish_reason == "length"
    assert (reply.usage.completion_tokens, reply.usage.total_tokens) == (16, len(prompt) + 16)


def test_a_chat_with_logprobs_whole_and_streamed(client, tokenizer, reference):
    request = {"messages": MESSAGES, "logprobs": True, "top_logprobs": 3, **GREEDY}
    reply = client.chat.completions.create(**request, extra_body={"return_token_ids": True})
    [choice] = reply.choices
    prompt = chat_ids(tokenizer)
    assert reply.prompt_token_ids == prompt
    assert choice.message.content == tokenizer.decode(choice.token_ids, skip_special_tokens=True)
    assert "Paris" in choice.message.content
    assert (choice.message.role, choice.finish_reason) == ("assistant", "stop")
    rows = reference(prompt + choice.token_ids)[len(prompt) - 1 : -1]
    for entry, row in zip(choice.logprobs.content, rows, strict=True):
        values, ids = row.topk(3)
        assert [top.token for top in entry.top_logprobs] == [tokenizer.decode([i]) for i in ids]
        assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values, abs=TOLERANCE)
        assert entry.logprob == entry.top_logprobs[0].logprob
        assert bytes(entry.bytes) == entry.token.encode()

    *chunks, last = client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    )
    parts = [chunk.choices[0] for chunk in chunks]
    assert parts[0].delta.role == "assistant"
    assert parts[0].delta.content
    assert "".join(part.delta.content for part in parts) == choice.message.content
    assert [entry for part in parts for entry in part.logprobs.content] == choice.logprobs.content
    assert [part.finish_reason for part in parts] == [None] * (len(parts) - 1) + ["stop"]
    assert {(chunk.id, chunk.object) for chunk in chunks} == {(last.id, "chat.completion.chunk")}
    assert last.choices == []
    assert last.usage.total_tokens == len(prompt) + len(choice.token_ids)
    assert last.usage.prompt_tokens_details.cached_tokens > 0


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt(client, tokenizer, reference, max_tokens):
    ids = tokenizer.encode(PROMPT)
    [choice] = client.completions.create(
        prompt=[ids], echo=True, logprobs=2, max_tokens=max_tokens, **GREEDY
    ).choices
    rows = reference(ids)
    ids += [rows[-1].argmax().item()] * max_tokens
    scores = choice.logprobs
    assert choice.text == tokenizer.decode(ids)
    assert scores.tokens == [tokenizer.decode([i]) for i in ids]
    assert scores.text_offset == [len(tokenizer.decode(ids[:i])) for i in range(len(ids))]
    assert scores.token_logprobs[0] is scores.top_logprobs[0] is None
    for i, row in enumerate(rows[: len(ids) - 1], 1):
        shown = [*row.topk(2).indices, ids[i]]
        expected = {tokenizer.decode([token]): row[token].item() for token in shown}
        assert scores.top_logprobs[i] == pytest.approx(expected, abs=TOLERANCE)
        assert scores.token_logprobs[i] == scores.top_logprobs[i][scores.tokens[i]]


def test_prompt_logprobs_have_ranks(client, tokenizer, reference):
    ids = chat_ids(tokenizer)
    reply = client.chat.completions.create(
        messages=MESSAGES, max_completion_tokens=1, extra_body={"prompt_logprobs": 1}, **GREEDY
    )
    first, *rest = reply.prompt_logprobs
    assert first is None
    for entry, token, row in zip(rest, ids[1:], reference(ids)[:-1], strict=True):
        assert set(entry) == {str(token), str(row.argmax().item())}
        scored = entry[str(token)]
        assert scored["logprob"] == pytest.approx(row[token].item(), abs=TOLERANCE)
        assert scored["decoded_token"] == tokenizer.decode([token])
        assert (row > row[token] + TOLERANCE).sum() < scored["rank"]
        assert scored["rank"] <= (row > row[token] - TOLERANCE).sum()


def test_lists_of_prompts_and_n(client, tokenizer):
    prompts = [PROMPT, "def main():"]
    request = {"model": "org/alias", "n": 2, "seed": 2**63 + 1, "max_tokens": 5, "temperature": 1.5}
    reply = client.completions.create(prompt=prompts, **request)
    texts = [choice.text for choice in reply.choices]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len(set(texts)) == 4
    assert reply.usage.prompt_tokens == sum(len(tokenizer.encode(p)) for p in prompts)
    alone = client.completions.create(prompt=prompts[1], **request)
    assert [choice.text for choice in alone.choices] == texts[2:]
    next_seed = client.completions.create(prompt=prompts[1], **request | {"seed": 2**63 + 2})
    assert [choice.text for choice in next_seed.choices] != texts[2:]

    streamed = [""] * 4
    for chunk in client.completions.create(prompt=prompts, stream=True, **request):
        streamed[chunk.choices[0].index] += chunk.choices[0].text
    assert streamed == texts


def test_stops(client, tokenizer):
    def complete(**extra):
        [choice] = client.completions.create(prompt="1, 2, 3,", extra_body=extra, **GREEDY).choices
        return choice.text, choice.finish_reason, choice.stop_reason

    assert complete(stop=", 5") == (" 4", "stop", ", 5")
    assert complete(stop=[", 5"], include_stop_str_in_output=True) == (" 4, 5", "stop", ", 5")
    [comma] = tokenizer.encode(",")
    assert complete(stop_token_ids=[comma])[1:] == ("stop", comma)


@pytest.mark.parametrize("narrow", [{"top_k": 1}, {"top_p": 1e-6}, {"min_p": 1}])
def test_filters_reach_the_sampler(client, narrow):
    request = {"model": "smol", "prompt": "Once upon", "max_tokens": 4, "seed": 1}
    hot = client.completions.create(**request, temperature=2, extra_body=narrow)
    assert hot.choices[0].text == client.completions.create(**request | GREEDY).choices[0].text


def test_models(client):
    assert [(model.id, model.max_model_len) for model in client.models.list()] == [
        ("smol", 512),
        ("org/alias", 512),
    ]
    assert client.models.retrieve("org/alias").id == "org/alias"
    with pytest.raises(openai.NotFoundError, match="gpt-4 does not exist; this server has smol"):
        client.chat.completions.create(model="gpt-4", messages=MESSAGES)


def test_tokenize_and_detokenize(server, tokenizer):
    text = 'Ünï "code" \\ 🙂\x00\n\u2028'
    with web_client(server) as web:
        reply = web.post("/tokenize", json={"prompt": text, "return_token_strs": True}).json()
        ids = tokenizer.encode(text)
        assert reply == {
            "count": len(ids),
            "max_model_len": 512,
            "tokens": ids,
            "token_strs": tokenizer.convert_ids_to_tokens(ids),
        }
        assert web.post("/detokenize", json={"tokens": ids}).json() == {"prompt": text}
        chat = web.post("/tokenize", json={"messages": MESSAGES}).json()
        assert chat["tokens"] == chat_ids(tokenizer)
