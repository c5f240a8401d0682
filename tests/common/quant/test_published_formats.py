"""Each recent family in the format that its publisher chose, and in those of re-quantizers."""

import dataclasses
import re

import pytest
import torch

from tests.common.quant.float_quantizers import DeepSeekV4, ModelOpt, MxFp4Blocks, TransformersFp8
from tests.common.quant.quantized import make_quantized
from tests.common.quant.quantizers import CompressedTensors, Fp8, nvfp4, packed
from tests.e2e.logits import GpuSubject
from tests.e2e.published import PUBLISHED, STEP

SIZES = {"hidden_size": 96, "intermediate_size": 288, "moe_intermediate_size": 288, "head_dim": 32}
LATENT = {"q_lora_rank": 64, "kv_lora_rank": 64, "qk_nope_head_dim": 22, "v_head_dim": 32}
SLIDING_HEADS = {"attention_other_setting": STEP["attention_other_setting"] | {"head_dim": 32}}
# All but the routers, the gates, and whatever is not a layer of the text model.
LINEARS = r"(?!.*(vision|visual|projector|router|\.gate$|_gate$|in_proj_ba|weights_proj)).*\.\d+\."
V4_LINEARS = r".*\.(wq_[ab]|(attn|engram)\.wkv|wo_[ab]|w[123])$"


class Only:
    """A codec that leaves alone the modules that `pattern` does not match."""

    def __init__(self, pattern, codec):
        self.pattern, self.codec = pattern, codec

    @property
    def config(self):
        return self.codec.config

    def __call__(self, module, weight):
        return self.codec(module, weight) if re.match(self.pattern, module) else None


class Stacks(Only):
    def stack(self, name, weight):
        return self.codec.stack(name, weight) if re.match(self.pattern, name) else None


CASES = {
    "gpt_oss": ({}, MxFp4Blocks(transposed=True)),
    "gemma4": ({"global_head_dim": 64}, Only(LINEARS, ModelOpt("NVFP4"))),
    "glm_moe_dsa": (LATENT, Only(LINEARS + "mlp", CompressedTensors(nvfp4()))),
    "glm5_next": ({"head_dim": 0}, Only(LINEARS + "mlp", ModelOpt("NVFP4"))),
    "kimi_k25": (
        {"head_dim": 10},
        Only(r".*\.experts\.", CompressedTensors(packed(4, group_size=32))),
    ),
    "minimax_m2": ({}, Only(LINEARS, Fp8([32, 32]))),
    "qwen3_next": ({"linear_value_head_dim": 32}, Only(LINEARS, Fp8([32, 32]))),
    "deepseek_v4": (
        {"q_lora_rank": 64, "o_lora_rank": 96, "index_head_dim": 32},
        Only(V4_LINEARS, DeepSeekV4([32, 32])),
    ),
    "nemotron_h": (
        {"moe_latent_size": 64, "mamba_head_dim": 16, "moe_shared_expert_intermediate_size": 160},
        Only(LINEARS, ModelOpt("NVFP4")),
    ),
    "minimax_m3_vl": ({"rotary_dim": 16}, Only(r".*\.experts\.", ModelOpt("NVFP4"))),
    "ministral3": ({}, Only(LINEARS, TransformersFp8())),
    "mistral4": (LATENT, Stacks(LINEARS, TransformersFp8())),
    "step3p7": (SLIDING_HEADS, Stacks(r".*moe\.\w+_proj", TransformersFp8([32, 32]))),
}


def quantized(name, scratch):
    sizes, codec = CASES[name]
    recipe = PUBLISHED[name]
    recipe = dataclasses.replace(recipe, config=recipe.config | SIZES | sizes, dtype=torch.float32)
    subject = make_quantized(recipe, codec, scratch, tokens=50)
    stored, floats = (folder / "model.safetensors" for folder in (subject.folder, subject.twin))
    assert stored.stat().st_size < 0.6 * floats.stat().st_size
    return subject


@pytest.mark.parametrize("name", CASES)
def test_agrees_with_its_float_twin_on_every_layout(name, tmp_path):
    subject = quantized(name, tmp_path)
    subject.check_accuracy("float32")
    subject.check_same_bits("auto", "--tp 3,2 --max-num-batched-tokens 7")


def test_deepseek_v4_with_experts_from_model_opt(tmp_path, monkeypatch):
    sizes, published = CASES["deepseek_v4"]

    class Requantized:
        config = published.config | {"moe_quant_algo": "NVFP4", "group_size": 16}

        def __call__(self, module, weight):
            return (ModelOpt("NVFP4") if ".experts." in module else published)(module, weight)

    monkeypatch.setitem(CASES, "deepseek_v4", (sizes, Requantized()))
    quantized("deepseek_v4", tmp_path).check_accuracy("float32")


def test_gpt_oss_on_emulated_gpus(tmp_path):
    subject = quantized("gpt_oss", tmp_path)
    on_gpus = GpuSubject(subject.folder, subject.tokens[:24])
    on_gpus.expected = subject.expected[:24]
    on_gpus.check_accuracy("float32")
    on_gpus.check_same_bits("auto", "--tp 3 --max-num-batched-tokens 7")
