"""The checkpoints of the `models` stage. A new family or format gets a row here."""

from dataclasses import dataclass, replace

import torch

from tests.e2e.checkpoints import Recipe
from tests.e2e.families import DENSE, FAMILIES, heads
from tests.e2e.unported import UNPORTED
from tools.gpu_check import formats


@dataclass(frozen=True)
class Case:
    recipe: Recipe
    stored_as: formats.Format | None = None
    loaded_bits: int | None = None  # For --quantization.
    as_bailing: bool = False
    with_adapter: bool = False
    sharded: bool = False  # Whether it is also tried on three ranks, which is slow on one GPU.


def resized(family: str, **sizes: object) -> Recipe:
    recipe = (DENSE | FAMILIES)[family]
    config = recipe.config | {"num_hidden_layers": 2, "hidden_size": 256} | sizes
    return Recipe(recipe.model_type, config, torch.bfloat16)


# The families' own sizes divide by nothing, which keeps attention off the tensor cores. These
# have the heads of published models, and sizes that the formats' groups divide.
EXPERTS = {"intermediate_size": 448, "moe_intermediate_size": 192}
LLAMA = resized("llama", **heads(4, 2, 128), intermediate_size=704)
MIXTURE = resized("qwen3_moe", **heads(8, 2, 64), **EXPERTS, num_experts=8, mlp_only_layers=[])
HYBRID = resized(
    "qwen3_5_moe",
    **heads(2, 1, 256),
    **EXPERTS,
    layer_types=["linear_attention", "full_attention"],
    linear_num_key_heads=1,
    linear_num_value_heads=3,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
    shared_expert_intermediate_size=128,
)
LATENT = resized(
    "deepseek_v32",
    **heads(4, 4, 64),
    **EXPERTS,
    n_routed_experts=8,
    q_lora_rank=128,
    kv_lora_rank=512,
    qk_nope_head_dim=128,
    qk_rope_head_dim=64,
    v_head_dim=128,
    index_n_heads=32,
    index_head_dim=128,
    index_topk=256,
)
WINDOWS = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 128}
SINKS = resized("gpt_oss", **heads(8, 1, 64), **WINDOWS, intermediate_size=192)
LARGE_HEADS = resized(
    "gemma4", **heads(8, 4, 256), **WINDOWS, global_head_dim=512, num_global_key_value_heads=1
)
NARROW_VALUES = resized(
    "mimo_v2_flash",
    **heads(8, 1, 192),
    **EXPERTS,
    **{f"swa_{key}": value for key, value in heads(8, 2, 192).items()},
    v_head_dim=128,
    swa_v_head_dim=128,
    hybrid_layer_pattern=[0, 1],
    moe_layer_freq=[0, 1],
)
SUMMARIES = resized(
    "deepseek_v4",
    **heads(8, 1, 512),
    **EXPERTS,
    compress_ratios=[128, 4],
    qk_rope_head_dim=64,
    q_lora_rank=128,
    o_groups=2,
    o_lora_rank=128,
    sliding_window=128,
    index_head_dim=128,
    index_topk=64,
)

CASES = {name: Case(recipe) for name, recipe in (DENSE | FAMILIES | UNPORTED).items()} | {
    "bailing_moe": Case(FAMILIES["glm4_moe"], as_bailing=True),
    "ministral": Case(replace(DENSE["mistral"], model_type="ministral")),
    "llama-bf16": Case(LLAMA, sharded=True),
    "llama-f16": Case(replace(LLAMA, dtype=torch.float16)),
    "llama-int8": Case(LLAMA, loaded_bits=8),
    "llama-int4": Case(LLAMA, loaded_bits=4),
    "llama-awq": Case(LLAMA, formats.AWQ),
    "llama-gptq-act-order": Case(LLAMA, formats.gptq(4, act_order=True), sharded=True),
    "llama-gptq-8-bit": Case(LLAMA, formats.gptq(8, act_order=False)),
    "llama-paroquant": Case(LLAMA, formats.paroquant(rounds=3)),
    "llama-int8-channels": Case(LLAMA, formats.INT8_CHANNELS),
    "llama-fp8-channels": Case(LLAMA, formats.FP8_CHANNELS),
    "llama-modelopt-fp8": Case(LLAMA, formats.MODELOPT_FP8),
    "llama-modelopt-nvfp4": Case(LLAMA, formats.MODELOPT_NVFP4, sharded=True),
    "llama-quark-mxfp4": Case(LLAMA, formats.QUARK_MXFP4),
    "llama-mxfp8": Case(LLAMA, formats.MXFP8),
    "llama-fbgemm-fp8": Case(LLAMA, formats.FBGEMM_FP8),
    "llama-auto-round": Case(LLAMA, formats.AUTO_ROUND),
    "llama-lora": Case(LLAMA, with_adapter=True),
    "qwen3_moe-bf16": Case(MIXTURE),
    "qwen3_moe-w4a16": Case(MIXTURE, formats.W4A16),
    "qwen3_moe-mxfp4": Case(replace(MIXTURE, fused_experts=True), formats.MXFP4_BLOCKS),
    "qwen3_5_moe-bf16": Case(HYBRID, sharded=True),
    "gpt_oss-bf16": Case(SINKS, sharded=True),
    "gemma4-bf16": Case(LARGE_HEADS),
    "mimo_v2_flash-bf16": Case(NARROW_VALUES),
    "deepseek_v4-bf16": Case(SUMMARIES, sharded=True),
    "deepseek_v32-bf16": Case(LATENT),
    "deepseek_v32-fp8-blocks": Case(LATENT, formats.FP8_BLOCKS, sharded=True),
}
