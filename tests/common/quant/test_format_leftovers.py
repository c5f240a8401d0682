"""What other tools leave in a checkpoint, or spell their own way, changes no logit."""

import functools
import json
import shutil

import numpy as np
import pytest
import torch

from tests.common.quant.quantized import MODELS, make_quantized
from tests.common.quant.quantizers import CompressedTensors, Fp8, packed
from tests.e2e.checkpoints import Recipe, edit_json, write_checkpoint
from tests.e2e.families import rewrite_tensors
from tests.e2e.logits import Subject

CODECS = {"fp8": Fp8(), "w4a16": CompressedTensors(packed(4, group_size=64))}
KV_CACHE = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True}
ATTENTION = "model.layers.1.self_attn."


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    @functools.cache
    def make(name):
        if name == "floats":
            return Subject(make("fp8").folder.with_name("floats"), make("fp8").tokens)
        return make_quantized(MODELS["tied"], CODECS[name], tmp_path_factory.mktemp(name), 12)

    return make


@pytest.fixture
def copy(tmp_path):
    def make(subject):
        return Subject(shutil.copytree(subject.folder, tmp_path / "copy"), subject.tokens)

    return make


def add_tensors(subject, *names):
    extra = {name: torch.tensor([0.25]) for name in names}
    rewrite_tensors(subject.folder, lambda tensors: tensors | extra)


def edit_scheme(subject, **changes):
    path = subject.folder / "config.json"
    scheme = json.loads(path.read_text()).get("quantization_config", {})
    edit_json(path, quantization_config=scheme | changes)


def assert_same_logits(one, other):
    assert np.array_equal(one.on_one_rank("float32"), other.on_one_rank("float32"))


def test_tensors_that_transformers_passes_over(plain, copy):
    subject = copy(plain("floats"))
    names = ["k_scale", "v_scale", "kv_scale", "k_proj.k_scale", "v_proj.output_scale"]
    names += ["rotary_emb.cos_cached", "o_proj._extra_state"]
    add_tensors(subject, "v_head.summary.weight", *(ATTENTION + name for name in names))
    subject.check_accuracy("float32")


def test_a_model_saved_without_its_head(plain, copy):
    subject = copy(plain("floats"))
    rewrite_tensors(
        subject.folder,
        lambda tensors: {name.removeprefix("model."): tensor for name, tensor in tensors.items()},
    )
    subject.check_accuracy("float32")


@pytest.mark.parametrize("row", [777, 19_990])
def test_a_tie_that_one_row_of_the_stored_head_contradicts(row, tmp_path):
    sizes = {"vocab_size": 20_000, "num_hidden_layers": 1, "tie_word_embeddings": True}
    write_checkpoint(Recipe("qwen3", sizes), tmp_path)

    def add_head(tensors):
        head = tensors["model.embed_tokens.weight"].clone()
        head[row] *= -3
        return tensors | {"lm_head.weight": head}

    rewrite_tensors(tmp_path, add_head)
    Subject(tmp_path, [1, 2, 3]).check_accuracy("float32")


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("w4a16", {"kv_cache_scheme": KV_CACHE}),
        ("fp8", {"kv_cache_scheme": "static"}),
        (
            "floats",
            {
                "quant_method": "compressed-tensors",
                "format": "dense",
                "config_groups": {"group_0": {"targets": ["Qwen3Attention"], "weights": None}},
                "kv_cache_scheme": KV_CACHE,
            },
        ),
    ],
)
def test_scales_for_an_8_bit_cache(plain, copy, name, changes):
    subject = copy(plain(name))
    edit_scheme(subject, **changes)
    add_tensors(subject, *(ATTENTION + part for part in ["k_scale", "v_scale", "k_zero_point"]))
    assert_same_logits(subject, plain(name))


@pytest.mark.parametrize("spelling", ["float8_e4m3fn", "torch.float8_e4m3fn", "E4M3FN"])
def test_other_names_of_e4m3(plain, copy, spelling):
    subject = copy(plain("fp8"))
    edit_scheme(subject, fmt=spelling)
    assert_same_logits(subject, plain("fp8"))
