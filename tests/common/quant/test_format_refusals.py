"""Faults of quantized checkpoints are named by the coordinator, before anything loads."""

import functools
import json
import shutil

import pytest
import torch

from tests.common.quant.float_quantizers import DeepSeekV4, ModelOpt, MxFp4Blocks, Quark
from tests.common.quant.quantized import MODELS, make_quantized
from tests.common.quant.quantizers import CompressedTensors, Fp8, Gptq, ParoQuant, nvfp4, packed
from tests.e2e.checkpoints import edit_json
from tests.e2e.families import rewrite_tensors
from tests.support.processes import run
from tests.support.published import BLOCK_FP8, PAROQUANT, w4a16

CODECS = {
    "compressed-tensors": CompressedTensors(
        packed(4, group_size=64, symmetric=False, actorder="group")
    ),
    "gptq": Gptq(4, 64, desc_act=True),
    "paroquant": ParoQuant(64),
    "fp8": Fp8([64, 64]),
    "modelopt": ModelOpt("NVFP4"),
    "compressed_tensors": CompressedTensors(nvfp4()),
    "quark": Quark(),
}
NVFP4 = CODECS["modelopt"].config
MIXED = NVFP4 | {"quant_algo": "MIXED_PRECISION"}
QUARK = CODECS["quark"].config
AUTO_ROUND = {"quant_method": "auto-round"}
DOWN = "model.layers.1.mlp.down_proj."


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    @functools.cache
    def make(method):
        return make_quantized(
            MODELS["tied"], CODECS[method], tmp_path_factory.mktemp(method)
        ).folder

    return make


def refusal(folder, *flags):
    """`plan` starts no worker."""
    return run("plan", folder, *flags, status=1).stderr


def weights(**changes):
    config = w4a16()
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("scheme", "message"),
    [
        ({"quant_method": "bitsandbytes"}, '.quant_method is "bitsandbytes", but the supported'),
        ({"quant_method": "nvfp4"}, '.quant_method is "nvfp4"'),
        ({"bits": 4}, ".quant_method is missing"),
        ({"quant_method": "awq", "version": "gemv"}, '.version is "gemv"'),
        ({"quant_method": "awq", "w_bit": 8}, ".w_bit is 8"),
        ({"quant_method": "awq", "zero_point": False}, ".zero_point is false"),
        ({"quant_method": "awq", "group_size": 48}, ".group_size is 48"),
        ({"quant_method": "gptq", "bits": 3}, ".bits is 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, '.checkpoint_format is "marlin"'),
        ({"quant_method": "gptq", "pack_dtype": "int16"}, '.pack_dtype is "int16"'),
        ({"quant_method": "gptq", "meta": {"rotation": "hadamard"}}, '.rotation is "hadamard"'),
        ({"quant_method": "gptq", "dynamic": {"-:(": {}}}, '"(" is not a regular expression'),
        ({"quant_method": "gptq", "dynamic": {"x": {"bits": 2}}}, ".dynamic.x.bits is 2"),
        (PAROQUANT | {"group_size": 256}, ".group_size is 256"),
        (BLOCK_FP8 | {"fmt": "e5m2"}, '.fmt is "e5m2"'),
        (BLOCK_FP8 | {"fmt": "float8_e4m3fnuz"}, '.fmt is "float8_e4m3fnuz"'),
        (BLOCK_FP8 | {"weight_block_size": [128]}, ".weight_block_size is [128]"),
        (w4a16() | {"format": "nvfp4-pack-quantized"}, '.format is "nvfp4-pack-quantized"'),
        (w4a16() | {"transform_config": {"config_groups": {}}}, ".transform_config is"),
        (w4a16() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (w4a16() | {"config_groups": {"W2A16": ["Linear"]}}, ".W2A16 is"),
        (weights(strategy="tensor_group"), '.strategy is "tensor_group"'),
        (weights(num_bits=6), ".num_bits is 6"),
        (weights(type="float"), ".group_size is 128, but that format has groups of 32"),
        (weights(type="float", strategy="tensor_group"), "has groups of 16"),
        (weights(type="float", strategy="channel"), '.strategy is "channel"'),
        (weights(type="float", group_size=32, actorder="group"), '.actorder is "group"'),
        (BLOCK_FP8 | {"expert_dtype": "int4"}, '.expert_dtype is "int4"'),
        (BLOCK_FP8 | {"moe_quant_algo": "INT4"}, '.moe_quant_algo is "INT4"'),
        (BLOCK_FP8 | {"moe_quant_algo": "NVFP4", "moe_quant_format": "x"}, ".moe_quant_format is"),
        (NVFP4 | {"group_size": 32}, ".group_size is 32"),
        (NVFP4 | {"config_groups": {"g": {"weights": {"group_size": 32}}}}, ".group_size is 32"),
        (MIXED, ".quantized_layers is missing"),
        (MIXED | {"quantized_layers": {"x": {"quant_algo": "W4A8_AWQ"}}}, ".x.quant_algo is"),
        (QUARK | {"algo_config": [{"name": "rotation"}]}, ".algo_config is"),
        (QUARK | {"global_quant_config": {"weight": {"dtype": "fp6_e2m3"}}}, ".dtype is"),
        (AUTO_ROUND | {"packing_format": "auto_round:llm_compressor"}, ".packing_format is"),
        (AUTO_ROUND | {"data_type": "mx_fp"}, '.data_type is "mx_fp"'),
        (AUTO_ROUND | {"rotation_config": {"block_size": 32}}, ".rotation_config is"),
        (AUTO_ROUND | {"extra_config": {"x": {"bits": 3}}}, ".extra_config.x.bits is 3"),
        (weights(actorder="random"), '.actorder is "random"'),
    ],
)
def test_refuses_what_is_not_implemented(sound, scheme, message, tmp_path):
    shutil.copy(sound("fp8") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=scheme)
    assert message in refusal(tmp_path)


def spoiled(source, name, change, folder):
    def spoil(tensors):
        tensor = tensors.pop(name, None)
        return tensors | ({name: change(tensor).contiguous()} if change else {})

    shutil.copytree(source, folder, dirs_exist_ok=True)
    rewrite_tensors(folder, spoil)
    return folder


def with_first(value):
    def change(tensor):
        tensor.view(-1)[0] = value(tensor.view(-1)) if callable(value) else value
        return tensor

    return change


@pytest.mark.parametrize(
    ("method", "part", "change", "message"),
    [
        ("compressed-tensors", "weight_scale", None, f"missing: {DOWN}weight_scale"),
        ("compressed-tensors", "weight_zero_point", None, f"missing: {DOWN}weight_zero_point"),
        ("compressed-tensors", "weight_g_idx", None, f"missing: {DOWN}weight_g_idx"),
        ("compressed-tensors", "weight_g_idx", with_first(-1), "weight_g_idx[0] is -1"),
        ("compressed-tensors", "weight_scale", lambda t: t[:, :4], "shape [192, 4], not [192, 7]"),
        ("gptq", "g_idx", with_first(7), f"{DOWN}g_idx[0] is 7, but the groups are 0 to 6"),
        ("gptq", "g_idx", torch.zeros_like, f"{DOWN}g_idx gives group 0 448 inputs, not 64"),
        ("gptq", "qweight", lambda t: t.T, "shape [192, 56], not [56, 192]"),
        ("gptq", "qzeros", lambda t: t.float(), "has type F32, not I32"),
        ("gptq", "bias", lambda _: torch.ones(192), f"not part of the model: {DOWN}bias"),
        ("paroquant", "pairs", with_first(64), f"{DOWN}pairs[0, 0] is 64"),
        ("paroquant", "pairs", with_first(-3), f"{DOWN}pairs[0, 0] is -3"),
        ("paroquant", "pairs", with_first(lambda pairs: pairs[5]), f"{DOWN}pairs[0, 5] is"),
        ("paroquant", "theta", lambda t: t[:4], "shape [4, 224], not [8, 224]"),
        ("paroquant", "channel_scales", None, f"missing: {DOWN}channel_scales"),
        ("fp8", "weight_scale_inv", None, f"missing: {DOWN}weight_scale_inv"),
        ("fp8", "weight", lambda t: t.view(torch.float8_e5m2), "has type F8_E5M2, not F8_E4M3"),
        ("fp8", "weight", lambda t: t.bfloat16(), f"not part of the model: {DOWN}weight_scale_inv"),
        ("fp8", "weight_scale_inv", lambda t: t.byte(), "has type U8, not F32"),
        ("modelopt", "weight_scale", None, f"missing: {DOWN}weight_scale"),
        ("modelopt", "weight_scale_2", None, f"missing: {DOWN}weight_scale_2"),
        ("modelopt", "weight_scale", lambda t: t[:, ::2], "shape [192, 14], not [192, 28]"),
        ("modelopt", "weight_scale", lambda t: t.float(), "has type F32, not F8_E4M3"),
        ("modelopt", "pre_quant_scale", lambda _: torch.ones(448), f"{DOWN}pre_quant_scale"),
        ("compressed_tensors", "weight_global_scale", None, f"missing: {DOWN}weight_global_scale"),
    ],
)
def test_refuses_a_faulty_tensor(sound, method, part, change, message, tmp_path):
    assert message in refusal(spoiled(sound(method), DOWN + part, change, tmp_path))


@pytest.mark.parametrize(
    ("method", "part", "value", "message"),
    [
        ("gptq", "scales", torch.inf, "NaN or infinity"),
        ("modelopt", "weight_scale", torch.nan, "NaN or infinity"),
        ("modelopt", "weight_scale_2", torch.nan, "NaN or infinity"),
        ("compressed_tensors", "weight_global_scale", 0, "zero"),
        ("quark", "weight_scale", 255, "NaN"),
    ],
)
def test_refuses_a_scale_that_is_no_number(sound, method, part, value, message, tmp_path):
    """`plan` reads no scales. This coordinator has no worker."""
    spoiled(sound(method), DOWN + part, with_first(value), tmp_path)
    error = run("coordinator", tmp_path, "--workers", 1, status=1).stderr
    assert f"{DOWN}{part} in model.safetensors holds {message}" in error


def test_refuses_faulty_experts(tmp_path):
    stack = "model.layers.1.mlp.experts.down_proj"
    folder = make_quantized(MODELS["stacked"], MxFp4Blocks(), tmp_path / "stacked").folder
    for part, change, message in [
        ("_scales", None, f"missing: {stack}_scales"),
        ("_blocks", lambda t: t.view(5, 192, 20, 8), "[5, 192, 20, 8], not [5, 192, 10, 16]"),
    ]:
        assert message in refusal(spoiled(folder, stack + part, change, tmp_path / part))

    codec = DeepSeekV4([64, 64])
    folder = make_quantized(MODELS["experts"], codec, tmp_path / "apart").folder
    edit_json(folder / "config.json", quantization_config=codec.config | {"expert_dtype": "fp8"})
    assert "has type I8, not F8_E4M3" in refusal(folder)


def test_refuses_codes_that_the_config_does_not_explain(sound, tmp_path):
    shutil.copytree(sound("gptq"), tmp_path, dirs_exist_ok=True)
    edit_json(tmp_path / "config.json", quantization_config=None)
    assert "not part of the model: model.layers.0.mlp.down_proj.g_idx" in refusal(tmp_path)
    (tmp_path / "quantize_config.json").write_text(json.dumps({"bits": 2}))
    assert "quantize_config.json: bits is 2" in refusal(tmp_path)


def test_the_quantization_flag_may_only_name_the_checkpoints_scheme(sound):
    for method in CODECS:
        run("plan", sound(method), "--quantization", method)
    run("plan", sound("gptq"), "-q", "GPTQ_Marlin")
    assert "is awq, but the checkpoint is quantized with gptq" in refusal(
        sound("gptq"), "-q", "awq"
    )
    assert "already quantized (fp8)" in refusal(sound("fp8"), "-q", "int4")
    assert "the checkpoint is not quantized" in refusal(
        sound("fp8").with_name("floats"), "-q", "awq"
    )
    assert "is fp8, but the checkpoint is quantized with gptq" in refusal(
        sound("gptq"), "-q", "fp8"
    )
    run("plan", sound("modelopt"), "-q", "modelopt_fp4")
    as_stored = run("plan", sound("fp8"), "--json").stdout
    assert run("plan", sound("fp8"), "--json", "-q", "fp8").stdout == as_stored
