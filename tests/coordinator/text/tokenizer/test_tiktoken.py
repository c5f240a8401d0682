"""Compares Kimi's tiktoken.model with the tiktoken package, on a vocabulary made here."""

import base64
import json
import random

import pytest
import tiktoken

from tests.coordinator.text.tokenizer.test_tokenizer import KIMI, drive, in_batches, texts

# As far after the vocabulary as Kimi has them, and whether they are special.
NAMED = {
    0: ("[BOS]", True),
    1: ("[EOS]", True),
    2: ("<|im_end|>", True),
    13: ("<|tool_call_begin|>", False),
    255: ("[PAD]", True),
}


def make_tokens():
    """Slices of texts in no order, so that many have several ways to form and some have none."""
    rng = random.Random(0)
    tokens = {bytes([byte]) for byte in range(256)} | {b"aa", b"aaa", b"aaaaa"}
    for text in filter(None, map(str.encode, texts("training"))):
        for start in rng.choices(range(len(text)), k=20):
            tokens.add(text[start : start + rng.choice([2, 2, 3, 3, 4, 6])])
    return rng.sample(sorted(tokens), len(tokens))


TOKENS = make_tokens()
FIRST = len(TOKENS)
LINES = [f"{base64.b64encode(token).decode()} {rank}" for rank, token in enumerate(TOKENS)]
DECODER = {FIRST + i: {"content": name, "special": flag} for i, (name, flag) in NAMED.items()}


def write(folder, lines=LINES, **settings):
    (folder / "tiktoken.model").write_text("".join(line + "\n" for line in lines))
    config = {"tokenizer_class": "TikTokenTokenizer", "added_tokens_decoder": DECODER}
    config |= {"bos_token": "[BOS]", "eos_token": "[EOS]", "pad_token": "[PAD]"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config | settings))
    return folder


@pytest.fixture(scope="module")
def reference():
    names = [NAMED.get(i, [f"<|reserved_token_{FIRST + i}|>"])[0] for i in range(256)]
    return tiktoken.Encoding(
        "kimi",
        pat_str=KIMI,
        mergeable_ranks={token: rank for rank, token in enumerate(TOKENS)},
        special_tokens={name: FIRST + i for i, name in enumerate(names)},
    )


def test_encodes_and_decodes_alike(reference, tmp_path):
    cases = [*texts("tiktoken"), *("a" * size for size in [*range(12), 100_000])]
    cases += ["Go渡轮go々〇ー's轮's", "[BOS] a<|im_end|><|tool_call_begin|>[PAD]"]
    cases += [f"<|reserved_token_{FIRST + i}|>" for i in [0, 3, 254, 256]]
    spans = [(0, 0x3500), (0x9F00, 0xA100), (0xF900, 0xFB00), (0x16FE0, 0x17000)]
    cases += in_batches([f"e{chr(c)}e " for span in spans for c in range(*span)])
    expected = [reference.encode(text, allowed_special="all") for text in cases]
    requests = [{"text": text, "add": True} for text in cases]
    requests += [{"prompt": [], "ids": ids, "skip": False} for ids in expected]
    answers = drive(write(tmp_path), requests)
    for i, text in enumerate(cases):
        assert answers[i] == expected[i], ascii(text)
        assert answers[len(cases) + i]["text"] == text


def test_only_special_tokens_are_skipped(tmp_path):
    ids = [FIRST + i for i in NAMED]
    [answer] = drive(write(tmp_path), [{"prompt": [], "ids": ids, "skip": True}])
    assert answer["text"] == "<|tool_call_begin|>"


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"lines": LINES[:200]}, "of the 256 bytes have a token"),
        ({"lines": LINES[1:]}, "token 0 must be a line with Base64"),
        ({"lines": ["?! 0"]}, "token 0 must be a line with Base64"),
        ({"lines": ["YQ== 0", "YQ== 1"]}, "token 1 repeats"),
        ({"lines": ["YWFh" * 400 + " 0"]}, "limit of 1024 bytes"),
        ({"tokenizer_class": "QWenTokenizer"}, 'tokenizer_class is "QWenTokenizer"'),
        ({"added_tokens_decoder": {5: {"content": "x"}}}, "5 is not among the ids"),
        ({"added_tokens_decoder": {FIRST: {"content": "aa"}}}, "repeats a token"),
    ],
)
def test_what_would_give_other_ids_is_refused(tmp_path, changes, words):
    with pytest.raises(AssertionError, match=words):
        drive(write(tmp_path, **changes), [])
