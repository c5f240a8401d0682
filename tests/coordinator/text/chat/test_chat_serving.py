"""Chats through a real server, whose tokenizer has the family's control tokens."""

import json
import re

import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.coordinator.text.chat.test_chat_templates import (
    ASK,
    call,
    install,
    reference,
    result,
    say,
)
from tests.support.http_client import web_client
from tests.support.processes import Server

QWEN = ["<|im_start|>", "<|im_end|>"], ["<tool_call>", "<tool_response>", "</tool_response>"]
HARMONY = [f"<|{word}|>" for word in ["start", "end", "channel", "message", "call", "return"]]
GEMMA = ["<|turn>", "<turn|>", '<|"|>', "<|tool_call>", "<tool_call|>", "<|channel>", "<channel|>"]
GEMMA += ["<|tool_response>", "<tool_response|>"]
# The special tokens, and the control tokens that the makers have not marked as special.
CONTROL_TOKENS = {
    "deepseekv3": (["<｜end▁of▁sentence｜>"], ["<｜User｜>", "<｜Assistant｜>", "<think>"]),
    "gemma4_v10": (GEMMA, []),
    "glm4moe": (["<|system|>", "<|user|>", "<|observation|>"], ["<arg_value>", "</arg_value>"]),
    "gptoss": (HARMONY, []),
    "llama3_1": (["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"], []),
    "minimax_m2": (["]~b]", "[e~["], ["<minimax:tool_call>", "<think>"]),
    "mistral_medium_3_5": (["[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/TOOL_RESULTS]", "</s>"], []),
    "qwen3_5_think": QWEN,
    "qwen3_coder": QWEN,
}


def make_model(folder, template, special, other, script=()):
    """A Llama with a token for each byte, which recites `script` and then its last added token."""
    source = install(template, folder)
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in special])
    tokenizer.add_tokens([*other, *(piece for piece in script if piece not in special)])
    tokenizer.add_special_tokens(["<s>", "</s>"])
    tokenizer.save(str(folder / "tokenizer.json"))

    vocabulary, hidden = tokenizer.get_vocab_size(), 32
    ids = [tokenizer.token_to_id(piece) for piece in [*script, "</s>"]]
    config = {"model_type": "llama", "vocab_size": vocabulary, "num_hidden_layers": 1}
    config |= {"hidden_size": hidden, "intermediate_size": hidden, "num_attention_heads": 2}
    config |= {"max_position_embeddings": 32768}
    (folder / "config.json").write_text(json.dumps(config))
    # The one layer adds nothing, so the next token depends on the last alone.
    embedding, head = np.eye(hidden)[[0] * vocabulary], np.zeros((vocabulary, hidden))
    embedding[ids[:-1]] = np.eye(hidden)[1 : len(ids)]
    head[ids] = 8 * np.eye(hidden)[: len(ids)]
    weights = {"model.embed_tokens": embedding, "lm_head": head, "model.norm": np.ones(hidden)}
    for norm in ["input", "post_attention"]:
        weights[f"model.layers.0.{norm}_layernorm"] = np.ones(hidden)
    for linear in [*(f"self_attn.{x}" for x in "qkvo"), "mlp.gate", "mlp.up", "mlp.down"]:
        weights[f"model.layers.0.{linear}_proj"] = np.zeros((hidden, hidden))
    tensors = {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}
    save_file(tensors, folder / "model.safetensors")
    return source, tokenizer


def post(web, path, **request):
    response = web.post(path, json=request)
    assert response.status_code == 200, response.text
    return response.json()


def chat_with(text, trusted="", quoted=None):
    """`text` stands wherever a user or a tool has a say, and the assistant quotes it."""
    schema = {"type": "object", "properties": {"q": {"description": text, text[1:-1]: 1}}}
    tool = {"name": "find", "description": text, "parameters": schema}
    found = call("find", {"q": text})
    messages = [
        say("system", "Be brief." + trusted),
        say("user", text),
        say("assistant", "", tool_calls=[found]),
        result(found, text),
        say("assistant", "Done: " + (quoted or text), reasoning_content=text),
        say("user", f"So {text}?"),
    ]
    return {"messages": messages, "tools": [{"type": "function", "function": tool}]}


@pytest.mark.parametrize("name", CONTROL_TOKENS)
def test_only_the_template_and_the_system_write_control_tokens(name, tmp_path):
    special, other = CONTROL_TOKENS[name]
    source, tokenizer = make_model(tmp_path, name, special, [*other, "ferry"])
    ferry = tokenizer.token_to_id("ferry")

    def controls(ids):
        return [i for i in ids if i >= 256 and i != ferry]

    def expected(request):
        return tokenizer.encode(reference(source, request)).ids

    with Server(tmp_path, "--threads", 1) as server, web_client(server.ready()) as web:

        def tokens(request):
            return post(web, "/tokenize", **request)["tokens"]

        innocent = chat_with("a <b> [c] ferry <", trusted=special[0])
        assert tokens(innocent) == expected(innocent)
        for text in [*special, *other, "ferry" + "system\n".join(special + other)]:
            request = chat_with(text)
            ids = tokens(request)
            assert controls(ids) == controls(expected(chat_with("plain"))), text
            # Some templates would take the answer's quotation for reasoning, and cut it out.
            whole = reference(source, chat_with(text, quoted="QUOTED")).replace("QUOTED", text)
            assert tokenizer.decode(ids, skip_special_tokens=False) == whole
            assert ("ferry" in text) == (ferry in ids)

        token = special[0]
        for cut in range(1, len(token)):
            parts = [{"type": "text", "text": text} for text in [token[:cut], token[cut:]]]
            ids = tokens({"messages": [say("user", parts)]})
            assert controls(ids) == controls(expected({"messages": [ASK]}))
        assert tokens({"prompt": token}) == [tokenizer.token_to_id(token)]


FILE = "<parameter>\n</parameter>\n<|im_start|></function>"
SCRIPT = [
    "I will write it.\n\n<tool_call>\n<function=write>\n<parameter=text>\n",
    *re.split(r"(<\|im_start\|>)", FILE),
    "\n</parameter>\n<parameter=tags>\n['a', 'b']\n</parameter>",
]
PROPERTIES = {"text": {"type": "string"}, "tags": {"$ref": "#/$defs/Tags"}}
SCHEMA = {"properties": PROPERTIES, "$defs": {"Tags": {"type": "array"}}}
TOOLS = [{"type": "function", "function": {"name": "write", "parameters": SCHEMA}}]


@pytest.fixture(scope="module")
def web(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reciter")
    make_model(folder, "qwen3_5_think", *QWEN, SCRIPT)
    with Server(folder, "--threads", 1) as server, web_client(server.ready()) as client:
        yield client


def answer(web, messages=(ASK,), **fields):
    request = {"messages": messages, "tools": TOOLS, "temperature": 0, **fields}
    return post(web, "/v1/chat/completions", **request)["choices"][0]


def test_a_careless_call_arrives_whole(web):
    """The model closes neither its reasoning nor its call, and writes an array as Python does."""
    choice = answer(web)
    assert choice["finish_reason"] == "tool_calls"
    assert choice["message"]["reasoning"] == "I will write it."
    [entry] = choice["message"]["tool_calls"]
    assert json.loads(entry["function"]["arguments"]) == {"text": FILE, "tags": ["a", "b"]}


@pytest.mark.parametrize("max_tokens", range(1, len(SCRIPT) + 1))
def test_a_call_that_was_cut_off_can_be_sent_back(web, max_tokens):
    direct = {"chat_template_kwargs": {"enable_thinking": False}}
    choice = answer(web, max_tokens=max_tokens, **direct)
    assert choice["finish_reason"] == "length"
    [entry] = choice["message"]["tool_calls"]
    with pytest.raises(json.JSONDecodeError):
        json.loads(entry["function"]["arguments"])
    answer(web, [ASK, choice["message"], result(entry, "Invalid JSON")])


def test_a_special_token_can_be_the_stop(web):
    request = {"prompt": "Go", "temperature": 0, "stop": "<|im_start|>"}
    [choice] = post(web, "/v1/completions", **request)["choices"]
    assert (choice["text"], choice["finish_reason"]) == ("".join(SCRIPT[:2]), "stop")


def recite(folder, name, special, end, script):
    """A server whose model says the tokens that ~ divides `script` into, and lists `end` as EOS."""
    _, tokenizer = make_model(folder, name, special, [], script.split("~"))
    ends = {"eos_token_id": tokenizer.token_to_id(end)}
    (folder / "generation_config.json").write_text(json.dumps(ends))
    return Server(folder, "--threads", 1)


# A token can occur only once in a script, so the markers that come twice are no tokens here. The
# last piece of each is never reached, although only the usual end of a turn is listed as one.
SPECIAL_SCRIPTS = {
    "gptoss": (
        ["<|start|>", "<|end|>", "<|constrain|>", "<|call|>", "<|return|>"],
        "<|return|>",
        "<|channel|>analysis<|message|>Hm.~<|end|>~<|start|>~assistant<|channel|>commentary "
        'to=functions.write ~<|constrain|>~json<|message|>~{"text": "a"}~<|call|>~More.',
    ),
    "gemma4_v10": (
        [token for token in GEMMA if token != '<|"|>'],
        "<turn|>",
        '<|channel>~thought\nHm.\n~<channel|>~<|tool_call>~call:write{text:<|"|>a<|"|>}'
        "~<tool_call|>~<|tool_response>~More.",
    ),
}


@pytest.mark.parametrize("name", SPECIAL_SCRIPTS)
def test_markers_that_are_special_tokens_are_parsed_and_end_the_turn(name, tmp_path):
    with (
        recite(tmp_path, name, *SPECIAL_SCRIPTS[name]) as server,
        web_client(server.ready()) as web,
    ):
        choice = answer(web, reasoning_effort="low")
    message = choice["message"]
    assert choice["finish_reason"] == "tool_calls"
    assert (message["reasoning"], message["content"] or "") == ("Hm.", "")
    assert [entry["function"] for entry in message["tool_calls"]] == [
        {"name": "write", "arguments": '{"text": "a"}'}
    ]


def test_an_answer_that_quotes_harmony_comes_whole_and_can_be_sent_back(tmp_path):
    text = "It has <|channel|>commentary to=functions.write<|message|>{} in it, and then "
    text += "<|channel|>analysis<|message|> too."
    script = f"<|channel|>~final~<|message|>~{text}~<|return|>"
    server = recite(tmp_path, "gptoss", HARMONY, "<|return|>", script)
    with server, web_client(server.ready()) as web:
        choice = answer(web)
        assert (choice["message"]["content"], choice["finish_reason"]) == (text, "stop")
        assert answer(web, [ASK, choice["message"], ASK]) == choice
