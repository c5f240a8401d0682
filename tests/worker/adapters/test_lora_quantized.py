"""Adapters on quantized bases."""

import pytest
import torch

from tests.common.quant.quantized import MODELS, make_quantized
from tests.common.quant.quantizers import Gptq, ParoQuant
from tests.e2e.checkpoints import random_model
from tests.worker.adapters.adapters import (
    ATTENTION,
    BASES,
    DELTA_NET,
    LATENT,
    MIXTURE,
    MLP,
    SHARED,
    TARGETS,
    Adapted,
    worst_error,
    write_adapter,
)


@pytest.mark.parametrize(("width", "lowest", "highest"), [("int4", -8, 7), ("int8", -127, 127)])
def test_base_quantized_while_loading(tmp_path, width, lowest, highest):
    """The weights lie on the quantizer's grid, so the float model is the reference."""
    model = random_model(BASES["llama"])
    for weight in model.parameters():
        if weight.dim() == 2:
            step = 2 ** round(torch.log2(3 * weight.std() / highest).item())
            codes = (weight.data / step).round().clamp(-highest, highest)
            codes[:, ::32] = lowest
            weight.data = codes * step
    model.save_pretrained(base := tmp_path / "base")
    subject = Adapted(base, write_adapter(base, tmp_path / "lora", **TARGETS["llama"]))
    assert worst_error(subject.on_one_rank(f"{width}-float32"), subject.expected) < 1e-3
    subject.check_same_bits(width, "--tp 3,2")


@pytest.mark.parametrize(
    ("model", "codec", "modules", "parameters"),
    [
        ("dense", Gptq(4, 64, desc_act=True, lm_head=True), [*ATTENTION, *MLP, "lm_head"], []),
        ("latent", Gptq(4, 64, desc_act=True, unlike=True), LATENT + SHARED, MIXTURE),
        ("hybrid", ParoQuant(64), ATTENTION + DELTA_NET, MIXTURE),
    ],
    ids=["shuffled g_idx", "shuffled g_idx in experts", "rotations"],
)
def test_quantized_checkpoint(tmp_path, model, codec, modules, parameters):
    base = make_quantized(MODELS[model], codec, tmp_path)
    options = {"target_modules": modules, "target_parameters": parameters}
    adapter = write_adapter(base.twin, tmp_path / "lora", **options)
    subject = Adapted(base.folder, adapter, count=40, twin=base.twin)
    subject.check_against_merged()
    subject.check_same_bits("float32", "--tp 7")
    subject.check_same_bits("auto", "--tp 2,3")
