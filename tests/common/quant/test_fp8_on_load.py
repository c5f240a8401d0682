"""`--quantization fp8` on a float checkpoint, against the same rounding in PyTorch."""

import dataclasses
import json
import shutil

import pytest
import torch

from tests.common.quant.quantized import MODELS, Quantized
from tests.e2e.checkpoints import ODD_SIZES, random_tokens, write_checkpoint
from tests.e2e.families import FAMILIES, rewrite_tensors
from tests.e2e.logits import GpuSubject
from tests.support.processes import run
from tests.support.published import write_published

FLAG = "--quantization fp8"


def rounded(weight):
    def round_group(group):
        scale = (group.abs().amax(-1, keepdim=True) / 448).bfloat16().float()
        codes = (group / scale).nan_to_num().clamp(-448, 448).to(torch.float8_e4m3fn)
        return codes.float() * scale

    return torch.cat([round_group(group) for group in weight.split(64, -1)], -1)


def as_loaded(name, tensor, config):
    if tensor.dim() < 2 or name.endswith(("gate.weight", "conv1d.weight")):
        return tensor
    if "kv_b_proj" not in name:
        return rounded(tensor)
    # Each head's keys are multiplied from the other side.
    by_head = tensor.unflatten(0, (config["num_attention_heads"], -1))
    keys, values = by_head.tensor_split([config["qk_nope_head_dim"]], 1)
    return torch.cat([rounded(keys.mT).mT, rounded(values)], 1).flatten(0, 1)


class WithFlag:
    def logits(self, mode, layout, count=None):
        return super().logits(mode, f"{FLAG} {layout}", count)


class OnCpus(WithFlag, Quantized):
    pass


class OnGpus(WithFlag, GpuSubject):
    pass


def make_subject(recipe, scratch, tokens):
    folder = write_checkpoint(dataclasses.replace(recipe, many_files=False), scratch / "floats")
    config = ODD_SIZES | recipe.config

    def with_a_row_of_zeros(tensors):
        tensors["model.embed_tokens.weight"][5] = 0
        return tensors

    rewrite_tensors(folder, with_a_row_of_zeros)
    twin = shutil.copytree(folder, scratch / "twin")
    rewrite_tensors(
        twin, lambda tensors: {n: as_loaded(n, t.float(), config) for n, t in tensors.items()}
    )
    return OnCpus(folder, twin, random_tokens(tokens, config["vocab_size"]))


@pytest.mark.parametrize(
    ("recipe", "layout"),
    [
        (MODELS["tied"], "--tp 3,2"),
        (FAMILIES["qwen3_5_moe"], "--tp 7"),
        (FAMILIES["deepseek_v3"], "--tp 3 --threads 2"),
    ],
    ids=["tied", "stacked", "latent"],
)
def test_agrees_with_pytorch_on_every_layout(recipe, layout, tmp_path):
    subject = make_subject(recipe, tmp_path, 24)
    subject.check_accuracy("float32")
    subject.check_same_bits("auto", layout)


def test_agrees_with_pytorch_on_gpus(tmp_path):
    cpus = make_subject(MODELS["tied"], tmp_path, 4)
    gpus = OnGpus(cpus.folder, cpus.tokens)
    gpus.expected = cpus.expected
    gpus.check_accuracy("float32")


def test_a_weight_takes_eight_and_a_quarter_bits(tmp_path):
    folder = write_published("glm-4-32b", tmp_path)
    report = json.loads(run("plan", folder, "--json", *FLAG.split()).stdout)
    bits = 8 * report["ranks"][0]["weight_bytes"] / report["parameters"]
    assert bits == pytest.approx(8.25, abs=0.002)
