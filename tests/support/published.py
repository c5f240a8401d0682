"""The sizes of published models, as configs for `plan` and for --load-format dummy."""

import json
from pathlib import Path
from typing import Any

Config = dict[str, Any]


def decoder(model_type: str, sizes: tuple[int, ...], **more: Any) -> Config:
    """`sizes` are layers, hidden size, heads, KV heads, MLP width and vocabulary."""
    keys = "num_hidden_layers hidden_size num_attention_heads num_key_value_heads"
    keys += " intermediate_size vocab_size"
    return {"model_type": model_type, **dict(zip(keys.split(), sizes, strict=True)), **more}


def experts(count: int, chosen: int, width: int) -> Config:
    return {"num_experts": count, "num_experts_per_tok": chosen, "moe_intermediate_size": width}


YARN = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096}

PUBLISHED: dict[str, Config] = {
    "mixtral-8x22b": decoder(
        "mixtral", (56, 6144, 48, 8, 16384, 32768), num_local_experts=8, num_experts_per_tok=2
    ),
    "glm-4-32b": decoder("glm4", (61, 6144, 48, 2, 23040, 151552), attention_bias=False),
    "qwen3-30b-a3b": decoder(
        "qwen3_moe", (48, 2048, 32, 4, 6144, 151936), head_dim=128, **experts(128, 8, 768)
    ),
    "ling-flash-2.0": decoder(
        "bailing_moe",
        (32, 4096, 32, 4, 9216, 157184),
        partial_rotary_factor=0.5,
        **experts(256, 8, 1024),
    ),
    "qwen3.5-27b": decoder("qwen3_5", (64, 5120, 24, 4, 17408, 248320), linear_num_value_heads=48),
    "qwen3.5-35b-a3b": decoder(
        "qwen3_5_moe",
        (40, 2048, 16, 2, 512, 248320),
        shared_expert_intermediate_size=512,
        **experts(256, 8, 512),
    ),
    "deepseek-v3.2": decoder(
        "deepseek_v32",
        (61, 7168, 128, 128, 18432, 129280),
        rope_scaling=YARN | {"mscale": 1, "mscale_all_dim": 1},
        **experts(256, 8, 2048),
    ),
}

LINEAR, INDEXED = "linear_attention", "deepseek_sparse_attention"
V4_SIZES: Config = {
    "head_dim": 512,
    "qk_rope_head_dim": 64,
    "o_groups": 8,
    "o_lora_rank": 1024,
    "sliding_window": 128,
    "index_topk": 512,
    "index_head_dim": 128,
    "num_experts_per_tok": 6,
    "n_shared_experts": 1,
    "rope_scaling": {"type": "yarn", "factor": 16, "original_max_position_embeddings": 65536},
}

# Those with several residual streams, tables or compressed caches, and their peers.
RECENT: dict[str, Config] = {
    "glm-5.3-flash": decoder(
        "glm5_next_text",
        (45, 4096, 64, 64, 12288, 154880),
        layer_types=[INDEXED if layer % 4 == 3 else LINEAR for layer in range(45)],
        first_k_dense_replace=3,
        linear_attn_config={"num_heads": 64, "head_dim": 128, "gate_lower_bound": -5.0},
        q_lora_rank=1536,
        kv_lora_rank=512,
        qk_nope_head_dim=256,
        qk_rope_head_dim=0,
        v_head_dim=256,
        index_n_heads=32,
        index_head_dim=128,
        index_topk=2048,
        index_kpool=4,
        n_routed_experts=288,
        n_shared_experts=1,
        num_experts_per_tok=8,
        moe_intermediate_size=2048,
    ),
    "deepseek-v4-flash": decoder(
        "deepseek_v4",
        (43, 4096, 64, 1, 2048, 129280),
        compress_ratios=[0, 0] + 20 * [4, 128] + [4],
        q_lora_rank=1024,
        index_n_heads=64,
        n_routed_experts=256,
        moe_intermediate_size=2048,
        **V4_SIZES,
    ),
    "deepseek-v4.1-flash": decoder(
        "deepseek_v41_text",
        (40, 5120, 64, 1, 2304, 129280),
        compress_ratios=2 * [0] + 18 * [2] + 20 * [1],
        kv_source_layer_ids=[2, 8, 14, 20],
        index_source_layer_ids=[2, 8, 14, 20, 24, 28, 32, 36],
        candidate_source_layer_id=20,
        candidate_topk_blocks=2048,
        candidate_block_size=8,
        engram_layer_ids=[1, 14],
        engram_max_ngram_size=4,
        engram_vocab_size=16_000_000,
        engram_n_heads=8,
        engram_head_dim=256,
        engram_pad_token_id=2,
        engram_compressed_vocab_size=99092,
        q_lora_rank=1280,
        index_n_heads=32,
        n_routed_experts=384,
        moe_intermediate_size=2304,
        **V4_SIZES,
    ),
    "qwen3.8-flash-next": decoder(
        "qwen4_exp_text",
        (48, 2560, 24, 2, 640, 248320),
        partial_rotary_factor=0.25,
        linear_num_value_heads=48,
        indexer_n_heads=4,
        indexer_head_dim=128,
        indexer_budget=2048,
        ple_layer_ids=[2],
        split_ngram_parts=128,
        eos_token_id=248044,
        shared_expert_intermediate_size=640,
        **experts(512, 10, 640),
    ),
    "nemotron-3-super": decoder(
        "nemotron_h",
        (88, 4096, 32, 2, 2688, 131072),
        hybrid_override_pattern=3 * "MEMEMEM*E" + 4 * "MEMEMEMEM*E" + "MEMEMEM*EMEMEMEME",
        n_routed_experts=512,
        num_experts_per_tok=22,
        moe_intermediate_size=2688,
        moe_latent_size=1024,
        moe_shared_expert_intermediate_size=5376,
    ),
    "minimax-m3": decoder(
        "minimax_m3_vl_text",
        (60, 6144, 64, 4, 3072, 200064),
        partial_rotary_factor=0.5,
        moe_layer_freq=3 * [0] + 57 * [1],
        sparse_attention_config={"sparse_attention_freq": 3 * [0] + 57 * [1]},
        num_local_experts=128,
        num_experts_per_tok=4,
    ),
    "kimi-k3": decoder(
        "kimi_linear",
        (93, 7168, 96, 96, 33792, 163840),
        layer_types=23 * [LINEAR, LINEAR, LINEAR, "full_attention"] + ["full_attention"],
        linear_attn_config={"num_heads": 96, "gate_lower_bound": -5.0, "use_full_rank_gate": True},
        q_lora_rank=1536,
        mla_use_output_gate=True,
        attn_res_block_size=12,
        hidden_act="situ",
        activation_situ_beta=4.0,
        activation_situ_linear_beta=25.0,
        routed_expert_hidden_size=3584,
        latent_moe_use_norm=True,
        num_shared_experts=2,
        **experts(896, 16, 3072),
    ),
}


def w4a16(group: int = 128, **weights: Any) -> Config:
    """The quantization config of compressed-tensors for 4-bit weights."""
    weights |= {"num_bits": 4, "strategy": "group", "group_size": group}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights}},
        "ignore": ["lm_head", r"re:.*mlp\.gate$"],
    }


PAROQUANT: Config = {"quant_method": "paroquant", "bits": 4, "group_size": 128, "krot": 8}
BLOCK_FP8: Config = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def write_published(name: str, folder: Path, **changes: Any) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps((PUBLISHED | RECENT)[name] | changes))
    return folder
