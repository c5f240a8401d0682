"""Faults of quantized checkpoints are named by the coordinator, before anything loads."""

import functools
import json
import shutil

import pytest
import torch

from tests.common.quant.quantized import MODELS, make_quantized
from tests.common.quant.quantizers import CompressedTensors, Fp8, Gptq, ParoQuant, packed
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
}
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
        ({"quant_method": "mxfp4"}, '.quant_method is "mxfp4"'),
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
        (w4a16() | {"config_groups": {"NVFP4": ["Linear"]}}, ".NVFP4 is"),
        (weights(strategy="tensor_group"), '.strategy is "tensor_group"'),
        (weights(type="float"), ".num_bits is 4"),
        (weights(actorder="random"), '.actorder is "random"'),
    ],
)
def test_refuses_what_is_not_implemented(sound, scheme, message, tmp_path):
    shutil.copy(sound("fp8") / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=scheme)
    assert message in refusal(tmp_path)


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
    ],
)
def test_refuses_a_faulty_tensor(sound, method, part, change, message, tmp_path):
    def spoil(tensors):
        tensor = tensors.pop(DOWN + part, None)
        return tensors | ({DOWN + part: change(tensor).contiguous()} if change else {})

    shutil.copytree(sound(method), tmp_path, dirs_exist_ok=True)
    rewrite_tensors(tmp_path, spoil)
    assert message in refusal(tmp_path)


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
        sound("fp8").with_name("floats"), "-q", "fp8"
    )
