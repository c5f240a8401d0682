"""Compares whole model folders with transformers' AutoTokenizer."""

import json
from functools import cache

import pytest
from tokenizers import AddedToken, Tokenizer
from transformers import AutoTokenizer

from tests.coordinator.text.tokenizer.test_tokenizer import FAMILIES, drive, texts

NEW = ["<|im_start|>", "<|im_end|>", "<tool>", "[PAD]", "<image>"]
CASES = [
    "<s>[INST] Hello [/INST] Hi</s><s>[INST]  two",
    " <s> a</s> b<unk>c",
    "<|im_start|>user\nHi <|im_end|> \n<|im_start|> a <tool> b[PAD]<image><|endoftext|>",
    "x\n 10 e\u0301 12345",
    *texts("folders", 40),
]


@cache
def trained(family):
    return FAMILIES[family]().to_str()


def entry(content, special=True, **flags):
    """As save_pretrained writes it."""
    plain = dict.fromkeys(["lstrip", "normalized", "rstrip", "single_word"], False)
    return {"content": content, **plain, "special": special, **flags}


def layouts(first, in_file):
    """For each way of naming further tokens, the files beside tokenizer.json."""
    known = {str(token.pop("id")): token for token in in_file}
    added = [entry(NEW[0]), entry(NEW[1], rstrip=True), entry(NEW[2], False, normalized=True)]
    named = {"eos_token": NEW[1], "pad_token": NEW[3], "image_token": NEW[4]}
    return {
        "nothing": {},
        "decoder": {
            "tokenizer_config": {
                "added_tokens_decoder": known | {str(first + i): t for i, t in enumerate(added)},
                **named,
            }
        },
        "decoder with a gap and other flags": {
            "tokenizer_config": {
                "added_tokens_decoder": known
                | {"2": entry("</s>", lstrip=True), "10000": added[0], "9999": added[1]}
            }
        },
        "names alone": {"tokenizer_config": {**named, "additional_special_tokens": NEW[:3]}},
        "older files": {
            "added_tokens": {NEW[2]: first + 1, NEW[1]: first},
            "special_tokens_map": {"eos_token": NEW[1], "pad_token": entry(NEW[3], lstrip=True)},
        },
    }


def check(folder, family, model_type, settings, layout):
    tokenizer = Tokenizer.from_str(trained(family))
    tokenizer.add_tokens([AddedToken("<in file>", normalized=False)])
    tokenizer.save(str(folder / "tokenizer.json"))
    in_file = json.loads(tokenizer.to_str())["added_tokens"]
    files = layouts(tokenizer.get_vocab_size(), in_file)[layout]
    files["tokenizer_config"] = files.get("tokenizer_config", {}) | settings
    for name, content in (files | {"config": {"model_type": model_type}}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    compare(folder)


def compare(folder):
    reference = AutoTokenizer.from_pretrained(folder)
    expected = [reference.encode(text) for text in CASES]
    answers = drive(folder, [{"text": text, "add": True} for text in CASES])
    for text, ids, wanted in zip(CASES, answers, expected, strict=True):
        assert ids == wanted, ascii(text)
    answers = drive(folder, [{"prompt": [], "ids": ids, "skip": True} for ids in expected])
    assert [answer["text"] for answer in answers] == reference.decode(expected, True)


@pytest.mark.parametrize("layout", layouts(0, []))
@pytest.mark.parametrize(
    ("family", "model_type", "name"),
    [
        ("llama3-glm4", "llama", "PreTrainedTokenizerFast"),
        ("llama2", "llama", "LlamaTokenizer"),
        ("qwen", "qwen2", "Qwen2Tokenizer"),
    ],
)
def test_tokens_named_beside_the_file(tmp_path, family, model_type, name, layout):
    check(tmp_path, family, model_type, {"tokenizer_class": name}, layout)


@pytest.mark.parametrize(
    ("family", "model_type", "name", "settings"),
    [
        ("llama2", "llama", "LlamaTokenizerFast", {"legacy": False}),
        ("llama2", "llama", "LlamaTokenizer", {"legacy": True}),
        ("llama2", "llama", "LlamaTokenizer", {"legacy": None, "add_prefix_space": None}),
        ("llama2", "llama", "LlamaTokenizer", {"add_prefix_space": False}),
        ("llama2", "llama", "LlamaTokenizer", {"add_bos_token": False, "add_eos_token": True}),
        ("llama2", "llama", "PreTrainedTokenizerFast", {}),
        ("llama2", "mistral", "LlamaTokenizer", {"legacy": False}),
        ("mistral-always", "llama", "LlamaTokenizer", {}),
        ("mistral-first", "mixtral", "LlamaTokenizer", {"legacy": True}),
        ("deepseek", "deepseek_v3", "LlamaTokenizerFast", {"legacy": True}),
        ("qwen", "qwen3_5", "Qwen2Tokenizer", {}),
        ("qwen3.5", "qwen3_5_text", "Qwen3_5Tokenizer", {}),
        ("gpt2", "qwen3", "Qwen2TokenizerFast", {}),
        ("deepseek", "llama", "GPT2Tokenizer", {}),
        ("qwen", "llama", "GPT2TokenizerFast", {"add_prefix_space": True}),
        ("llama2", "llama", "CodeLlamaTokenizer", {"legacy": True}),
        ("deepseek", "qwen2", "LlamaTokenizerFast", {}),
        ("gpt2", "qwen3_5", "PreTrainedTokenizerFast", {}),
        ("gpt2", "qwen3", "PreTrainedTokenizerFast", {}),
        ("gpt2", "qwen3", None, {}),
        ("gpt2", "qwen3_next", "Qwen2Tokenizer", {}),
        ("gpt-oss", "gpt_oss", "PreTrainedTokenizerFast", {}),
        ("gemma", "gemma4", "GemmaTokenizer", {"extra_special_tokens": ["<tool>"]}),
        ("llama2", "gemma4_text", "GemmaTokenizer", {"unk_token": "<s>"}),
        ("llama3-glm4", "glm_moe_dsa", "TokenizersBackend", {}),
        ("kimi", "kimi_k25", "GPT2Tokenizer", {}),
        ("minimax", "minimax_m2", "GPT2Tokenizer", {}),
        ("gpt2", "mimo_v2_flash", "Qwen2Tokenizer", {}),
        ("tekken", "mistral3", "LlamaTokenizerFast", {"legacy": True}),
        ("tekken", "mistral4", "TokenizersBackend", {}),
        ("llama2", "ministral", "LlamaTokenizer", {}),
        ("llama2", "ministral3", "LlamaTokenizer", {}),
        ("gpt2", "qwen4_exp", "Qwen2Tokenizer", {}),
        ("gpt2", "qwen4_exp", None, {}),
        ("llama3-glm4", "glm5_next", "TokenizersBackend", {}),
        ("deepseek", "deepseek_v4", "PreTrainedTokenizerFast", {}),
        ("tekken", "nemotron_h", "PreTrainedTokenizerFast", {}),
        ("minimax", "minimax_m3_vl", "PreTrainedTokenizerFast", {}),
        ("kimi", "kimi_linear", "GPT2Tokenizer", {}),
        ("deepseek", "step3p7", "LlamaTokenizerFast", {"legacy": True}),
    ],
)
def test_the_class_chooses_the_stages(tmp_path, family, model_type, name, settings):
    check(tmp_path, family, model_type, {"tokenizer_class": name, **settings}, "decoder")


def test_a_published_folder_whose_class_differs_from_its_file(real_model):
    compare(real_model)
