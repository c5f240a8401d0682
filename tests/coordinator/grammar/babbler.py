"""A tiny model with random weights, which says anything that a constraint lets it."""

import contextlib
import json
import random

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from tests.support.processes import Server
from tests.support.rpc import Rpc

END = "</s>"
# Beside a token for each byte, many that span the seams of a grammar.
PIECES = [*'{}[],:"\\\n -.019aeéxz<>/', "true", "null", "😀", "</", "\\n", '": ', "日本"]
CLOSERS = '"]}<'


def write_babbler(folder, special=(), added=()):
    """Writes all but the weights, and returns the tokenizer. It can spell any text in bytes."""
    rng = random.Random(0)
    spell = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = ["".join(rng.choices(PIECES, k=rng.randint(2, 4))) for _ in range(300)]
    tokens = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokens += sorted({spell.pre_tokenize_str(word)[0][0] for word in words})
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = spell, decoders.ByteLevel()
    tokenizer.add_special_tokens([AddedToken(token, special=True) for token in special])
    tokenizer.add_tokens(list(added))
    tokenizer.add_special_tokens(["<s>", END])
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"model_type": "llama", "num_hidden_layers": 2, "num_attention_heads": 3}
    config |= {"hidden_size": 24, "intermediate_size": 40, "max_position_embeddings": 8192}
    # Some rows have no token, and the last word of a mask is not full.
    config |= {"vocab_size": tokenizer.get_vocab_size() + 5}
    config |= {"eos_token_id": tokenizer.token_to_id(END)}
    (folder / "config.json").write_text(json.dumps(config))
    return tokenizer


class Babbler:
    def __init__(self, server, rpc, tokenizer):
        self.server, self.rpc, self.tokenizer = server, rpc, tokenizer
        self.end = tokenizer.token_to_id(END)
        # Without this, many a random walk would not end.
        self.bias = {str(self.end): 4}
        for token, index in tokenizer.get_vocab().items():
            if token in CLOSERS or index in tokenizer.get_added_tokens_decoder():
                self.bias[str(index)] = 4

    def request(self, seed=0, **fields):
        sampling = {"temperature": 1, "seed": seed, "logit_bias": self.bias}
        sampling |= fields.pop("sampling", {})
        return {"prompt": {"text": "Go"}, "max_tokens": 2000, "sampling": sampling} | fields

    def say(self, seed=0, **fields):
        """Each choice, joined."""
        return joined(self.rpc.generate(**self.request(seed, **fields)))

    def allows(self, text, **fields):
        """Whether a reply may be `text`. A stream is resumed from it, and urged to end."""
        tokens = self.tokenizer.encode(text).ids
        request = self.request(**fields, sampling={"logit_bias": {str(self.end): 100}})
        first = self.rpc.generate(**request | {"max_tokens": 1})[0]
        resume = {key: first[key] for key in ["seed", "prompt_hash", "weight_version"]}
        resume["choices"] = [{"token_ids": tokens}]
        stream = self.rpc.start("Inference/Generate", request | {"resume": resume})
        with contextlib.suppress(Exception):
            return list(next(stream).token_ids) == [self.end]
        assert "breaks the constraint" in stream.details()
        return False


def joined(messages):
    choices = {}
    for message in messages:
        empty = {"text": "", "reasoning": "", "token_ids": [], "calls": []}
        choice = choices.setdefault(message["index"], empty)
        for key in ["text", "reasoning", "token_ids"]:
            choice[key] += message[key]
        for call in message["tool_calls"]:
            if call["name"]:
                choice["calls"].append({"name": call["name"], "arguments": ""})
            choice["calls"][call["index"]]["arguments"] += call["arguments"]
        choice["finish"] = message["finish_reason"].removeprefix("FINISH_REASON_")
    return [choices[index] for index in sorted(choices)]


@contextlib.contextmanager
def babbling(folder, tokenizer, *flags):
    flags = ["--load-format", "dummy", "--threads", 1, "--kv-cache-memory-bytes", "64MiB", *flags]
    with Server(folder, *flags) as server, Rpc(server.ready().grpc_address) as rpc:
        yield Babbler(server, rpc, tokenizer)


def schema(value):
    return {"constraint": {"json_schema": json.dumps(value)}}
