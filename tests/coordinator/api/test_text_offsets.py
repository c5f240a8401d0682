"""`text_offset` with a tokenizer that adds a BOS and a space, against `tokenizers`' own offsets."""

import json
import shutil

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, processors

from tests.support.http_client import events, web_client
from tests.support.processes import Server

PIECES = ["<s>", "</s>", "<mask>", "▁", "a", "b", "é", "f", "i", "▁a", "▁ab"]
PIECES += [f"<0x{byte:02X}>" for byte in range(256)]


@pytest.fixture(scope="module")
def tokenizer():
    ids = {piece: i for i, piece in enumerate(PIECES)}
    tokenizer = Tokenizer(models.BPE(ids, [("▁", "a"), ("▁a", "b")], byte_fallback=True))
    spaces = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.normalizer = normalizers.Sequence([normalizers.NFKC(), *spaces])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    tokenizer.add_special_tokens([AddedToken(piece, normalized=False) for piece in PIECES[:3]])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    return tokenizer


@pytest.fixture(scope="module")
def complete(scripted_model, tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("offsets")
    tokenizer.save(str(folder / "tokenizer.json"))
    config = json.loads(shutil.copy(scripted_model / "config.json", folder / "c").read_text())
    config |= {"vocab_size": len(PIECES), "eos_token_id": 1}
    (folder / "config.json").write_text(json.dumps(config))
    flags = ["--load-format", "dummy", "--threads", 1]
    with Server(folder, *flags) as server, web_client(server.ready()) as web:

        def complete(prompt, then="▁ab", **fields):
            """The text and the offsets, when all that is generated is `then`."""
            request = {"prompt": prompt, "echo": True, "logprobs": 0, "max_tokens": 2}
            request |= {"temperature": 0, "logit_bias": {PIECES.index(then): 100}} | fields
            reply = web.post("/v1/completions", json=request)
            chunks = events(reply.text) if fields.get("stream") else [reply.json()]
            parts = [chunk["choices"][0] for chunk in chunks]
            offsets = [offset for part in parts for offset in part["logprobs"]["text_offset"]]
            return "".join(part["text"] for part in parts), offsets

        yield complete


@pytest.mark.parametrize("special", [True, False])
@pytest.mark.parametrize(
    "prompt",
    ["ab a", " ab  b", "<s>ab", "a</s> ab<mask>b", "a東b 🙂 a", "be\u0301 ab", "a\ufb01b ab"],
)
def test_offsets_in_a_text(complete, tokenizer, prompt, special):
    starts = [start for start, _ in tokenizer.encode(prompt, add_special_tokens=special).offsets]
    expected = (prompt + " ab ab", [*starts, len(prompt), len(prompt) + 3])
    for stream in [False, True]:
        assert complete(prompt, add_special_tokens=special, stream=stream) == expected


def test_offsets_in_a_prompt_of_ids(complete, tokenizer):
    ids = tokenizer.encode("ab a").ids
    assert complete(ids) == ("ab a ab ab", [0, 0, 2, 4, 7])
    assert complete(ids, skip_special_tokens=False) == ("<s> ab a ab ab", [0, 3, 6, 8, 11])


def test_tokens_that_are_left_out_of_the_output_take_no_room(complete):
    assert complete("a", then="<mask>") == ("a", [0, 0, 1, 1])
    assert complete("a", stop="b a") == ("a a", [0, 0, 1, 3])
    assert complete([0], echo=False) == ("ab ab", [0, 2])
