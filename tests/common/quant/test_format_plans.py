"""What is planned and made up from a quantization config alone."""

import dataclasses
import json
import shutil

import numpy as np
import pytest
import safetensors.torch
import torch

from tests.common.quant.float_quantizers import DeepSeekV4, ModelOpt, Quark
from tests.common.quant.quantized import MODELS, make_quantized
from tests.common.quant.quantizers import (
    AutoRound,
    Awq,
    CompressedTensors,
    Fp8,
    Gptq,
    ParoQuant,
    fp8,
    int8,
    mxfp4,
    nvfp4,
    packed,
)
from tests.e2e.checkpoints import Recipe, edit_json
from tests.e2e.families import heads
from tests.e2e.logits import Subject, rms
from tests.support.processes import run
from tests.support.published import BLOCK_FP8, PAROQUANT, w4a16, write_published


def plan(folder, flags=""):
    return json.loads(run("plan", folder, "--json", *flags.split()).stdout)


def weight_bytes(report):
    return sum(rank["weight_bytes"] for rank in report["ranks"])


@pytest.mark.parametrize(
    ("model", "scheme", "bits"),
    [
        # Its embedding and head, a tenth of it, stay in 16 bits.
        ("qwen3.5-27b", PAROQUANT, (5.2, 5.5)),
        ("ling-flash-2.0", w4a16(actorder="weight"), (4.2, 4.4)),
        ("ling-flash-2.0", w4a16(actorder="group"), (4.2, 4.7)),
        ("deepseek-v3.2", BLOCK_FP8, (8.2, 8.6)),
        ("qwen3-30b-a3b", ModelOpt("NVFP4").config, (4.7, 4.85)),
        # Its attention, a thirtieth of it, stays in 16 bits too.
        ("qwen3-30b-a3b", {"quant_method": "mxfp4"}, (4.8, 4.95)),
    ],
)
def test_published_models_plan_on_few_and_many_ranks(model, scheme, bits, tmp_path):
    write_published(model, tmp_path, quantization_config=scheme)
    for ranks in (1, 7, 16):
        report = plan(tmp_path, f"--tp {ranks}")
        assert (
            bits[0]
            < 8 * weight_bytes(report) / report["parameters"]
            < bits[1] * 1.05 ** (ranks > 1)
        )
        assert (
            max(rank["weight_bytes"] for rank in report["ranks"])
            < 1.1 * weight_bytes(report) / ranks
        )


@pytest.mark.parametrize(
    ("model", "scheme", "memory"),
    [("qwen3.5-27b", PAROQUANT, "24GiB"), ("ling-flash-2.0", w4a16(actorder="weight"), "80GiB")],
    ids=["r3", "r4"],
)
def test_fits_two_gpus_only_because_it_is_quantized(model, scheme, memory, tmp_path):
    flags = f"--tp 2 --max-model-len 32768 --gpu-memory {memory},{memory}"
    report = plan(write_published(model, tmp_path, quantization_config=scheme), flags)
    assert report["fits"]
    assert report["context_tokens"] >= 32768
    assert not plan(write_published(model, tmp_path), flags)["fits"]


@pytest.mark.parametrize(
    ("listed", "same"),
    [
        ("gate", []),
        ("mlp.gate", []),
        ("self_attn", ["q_proj", "k_proj", "v_proj", "o_proj"]),
        ("model.layers.*.self_attn", ["q_proj", "k_proj", "v_proj", "o_proj"]),
        ("*.self_attn.[qk]_proj", ["q_proj", "k_proj"]),
        ("language_model.model.layers.1", ["model.layers.1.self_attn", "model.layers.1.mlp"]),
    ],
)
def test_modules_that_stay_float_are_listed_in_many_ways(listed, same, tmp_path):
    def size(*modules):
        scheme = BLOCK_FP8 | {"modules_to_not_convert": modules}
        folder = write_published("mixtral-8x22b", tmp_path, quantization_config=scheme)
        edit_json(folder / "config.json", model_type="mistral", num_hidden_layers=12)
        return weight_bytes(plan(folder))

    assert size(listed) == size(*same)
    assert (size(listed) > size()) == bool(same)


def test_a_quantized_model_is_not_told_to_quantize(tmp_path):
    write_published("qwen3.5-27b", tmp_path, quantization_config=PAROQUANT)
    advice = run("plan", tmp_path, "--memory", "12GiB").stdout
    assert "quantized already" in advice
    assert "--quantization" not in advice


@pytest.mark.parametrize(
    ("model", "codec"),
    [
        ("dense", Awq(64)),
        ("dense", Gptq(8, 64, lm_head=True, dynamic={"-:.*up_proj": {}, ".*k_proj": {"bits": 4}})),
        ("tied", CompressedTensors(packed(4, group_size=64, symmetric=False, actorder="group"))),
        ("odd", CompressedTensors(int8(strategy="channel", symmetric=False))),
        (
            "odd",
            CompressedTensors(
                fp8(strategy="channel"), packed(4, strategy="channel") | {"targets": ["re:.*mlp"]}
            ),
        ),
        ("experts", ParoQuant(64)),
        ("odd-latent", Fp8([64, 64])),
        ("narrow", CompressedTensors(nvfp4())),
        ("dense", CompressedTensors(mxfp4())),
        ("experts", ModelOpt("NVFP4", {".*self_attn": "MXFP8", "lm_head": "NVFP4"})),
        ("experts", DeepSeekV4([64, 64])),
        ("dense", Quark()),
        ("wide", AutoRound("auto_round", {"lm_head": {"bits": 8}, r".*\.up_proj": {"bits": 16}})),
    ],
    ids=[
        *["awq", "gptq", "shuffled", "int8", "mixed", "paroquant", "fp8", "nvfp4", "mxfp4"],
        *["model-opt", "expert-type", "quark", "auto-round"],
    ],
)
def test_the_config_alone_gives_the_same_plan_and_dummy_weights(model, codec, tmp_path):
    real = make_quantized(
        dataclasses.replace(MODELS[model], dtype=torch.bfloat16), codec, tmp_path, 12
    )
    bare = tmp_path / "bare"
    bare.mkdir()
    shutil.copy(real.folder / "config.json", bare)
    assert plan(bare, "--tp 3") == plan(real.folder, "--tp 3")

    dummy = Subject(bare, real.tokens)
    logits = dummy.logits("auto", "--load-format dummy --tp 1")
    assert 0.5 < rms(logits) < 2
    assert np.array_equal(dummy.logits("auto", "--load-format dummy --tp 3,2"), logits)


@pytest.mark.parametrize(
    "codec",
    [ParoQuant(), Gptq(4, 128, desc_act=True), Fp8([128, 128]), ModelOpt("NVFP4"), Quark()],
    ids=lambda codec: codec.config["quant_method"],
)
def test_weights_take_about_their_stored_bytes(codec, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_hidden_layers": 1}
    recipe = Recipe("llama", sizes | heads(8, 8, 64), torch.bfloat16)
    folder = make_quantized(recipe, codec, tmp_path).folder
    tensors = safetensors.torch.load_file(folder / "model.safetensors")
    assert 0.98 < weight_bytes(plan(folder)) / sum(t.nbytes for t in tensors.values()) < 1.1
