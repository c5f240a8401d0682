"""Checkpoints of NVIDIA's ModelOpt, many of which say nothing of it in config.json."""

import json
import shutil

import pytest

from tests.common.quant.float_quantizers import ModelOpt
from tests.common.quant.quantized import MODELS, make_quantized
from tests.e2e.checkpoints import edit_json
from tests.e2e.families import rewrite_tensors
from tests.support.processes import run
from tests.support.published import write_published

PRODUCER = {"name": "modelopt", "version": "0.33.0"}


def describe_apart(folder, algorithm, excluded=("lm_head",)):
    fields = {"quant_algo": algorithm, "kv_cache_quant_algo": "FP8", "exclude_modules": excluded}
    edit_json(folder / "config.json", quantization_config=None)
    text = json.dumps({"producer": PRODUCER, "quantization": fields})
    (folder / "hf_quant_config.json").write_text(text)
    return folder


def describe_within(folder, algorithm, excluded=("lm_head",)):
    weights = {"dynamic": False, "num_bits": 8, "type": "float"}
    scheme = {
        "config_groups": {"group_0": {"weights": weights, "targets": ["Linear"]}},
        "ignore": excluded,
        "quant_algo": algorithm,
        "producer": PRODUCER,
    }
    edit_json(folder / "config.json", quantization_config=scheme)
    return folder


def plan(folder):
    return json.loads(run("plan", folder, "--json").stdout)


@pytest.mark.parametrize("algorithm", ["NVFP4_AWQ", "NVFP4_SVD", "W4A8_AWQ"])
@pytest.mark.parametrize(
    ("describe", "field"),
    [
        (describe_apart, "hf_quant_config.json: quantization.quant_algo"),
        (describe_within, "config.json: quantization_config.quant_algo"),
    ],
)
def test_other_formats_are_never_taken_for_floats(describe, field, algorithm, tmp_path):
    describe(write_published("qwen3-30b-a3b", tmp_path), algorithm)
    for command in [["plan"], ["bench", "--load-format", "dummy"]]:
        assert f'{field} is "{algorithm}"' in run(*command, tmp_path, status=1).stderr


@pytest.mark.parametrize("algorithm", ["FP8", "NVFP4"])
@pytest.mark.parametrize("describe", [describe_apart, describe_within])
def test_agrees_with_transformers_and_is_planned_from_its_config(describe, algorithm, tmp_path):
    subject = make_quantized(MODELS["dense"], ModelOpt(algorithm), tmp_path, 12)
    describe(subject.folder, algorithm)

    def as_model_opt(tensors):
        scale = tensors["model.layers.0.self_attn.k_proj.input_scale"]
        names = ["k_proj.input_scale", "k_proj.k_scale", "v_proj.v_scale"]
        return tensors | {f"model.layers.0.self_attn.{name}": scale.clone() for name in names}

    rewrite_tensors(subject.folder, as_model_opt)
    subject.check_accuracy("float32")
    weights = shutil.ignore_patterns("*.safetensors")
    bare = shutil.copytree(subject.folder, tmp_path / "bare", ignore=weights)
    assert plan(bare) == plan(subject.folder)


def test_a_plan_leaves_excluded_modules_float(tmp_path):
    def size(*description):
        folder = describe_apart(write_published("glm-4-32b", tmp_path), *description)
        return plan(folder)["ranks"][0]["weight_bytes"]

    floats = plan(write_published("glm-4-32b", tmp_path))["ranks"][0]["weight_bytes"]
    assert size(None) == size("FP8", ["lm_head", "model.layers.*"]) == floats
    per_layer = (floats - size("FP8", ["lm_head"])) / 61
    assert per_layer > 0.4 * floats / 61
    # Only the last also names the layers from 10 to 19.
    for layer in ["model.layers.1", "model.layers.1.*", "model.language_model.layers.1.*_proj"]:
        assert size("FP8", ["lm_head", layer]) == floats - 60 * per_layer
    assert size("FP8", ["lm_head", "model.layers.1*"]) == floats - 50 * per_layer
