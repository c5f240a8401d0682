"""Recipes in their publishers' own keys, shrunk to awkward sizes.

Their config.json is just these keys, which transformers reads as it would the published ones.
"""

import torch

from tests.e2e.checkpoints import Recipe

SLIDING, FULL = "sliding_attention", "full_attention"
SMALL_TOWER = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1}
SMALL_TOWER["num_attention_heads"] = 2

GPT_OSS = {
    "attention_bias": True,
    "hidden_act": "silu",
    "intermediate_size": 293,
    "layer_types": [SLIDING, FULL, SLIDING],
    "sliding_window": 19,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "experts_per_token": 3,
    "initial_context_length": 64,
    "rope_theta": 150000,
    "rope_scaling": {
        "rope_type": "yarn",
        "factor": 32.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "original_max_position_embeddings": 64,
        "truncate": False,
    },
    "max_position_embeddings": 2048,
    "swiglu_limit": 1.5,  # Low enough to be reached.
}

GEMMA4 = {
    "attention_k_eq_v": True,
    "enable_moe_block": False,
    "final_logit_softcapping": 3.0,
    "head_dim": 12,
    "global_head_dim": 24,
    "num_key_value_heads": 3,
    "num_global_key_value_heads": 2,
    "hidden_activation": "gelu_pytorch_tanh",
    "hidden_size_per_layer_input": 0,
    "num_kv_shared_layers": 0,
    "layer_types": [SLIDING, SLIDING, FULL],
    "sliding_window": 21,
    "rope_parameters": {
        FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1e6},
        SLIDING: {"rope_type": "default", "rope_theta": 1e4},
    },
    "use_bidirectional_attention": "vision",
    "use_double_wide_mlp": False,
    "tie_word_embeddings": True,
}
GEMMA4_EXPERTS = {
    "enable_moe_block": True,
    "num_experts": 7,
    "top_k_experts": 3,
    "moe_intermediate_size": 293,
}
GEMMA4_WRAPPER = {
    "model_type": "gemma4",
    "tie_word_embeddings": True,
    "audio_config": None,
    "vision_config": SMALL_TOWER
    | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4, "patch_size": 2},
}

LATENT_SIZES = {
    "num_attention_heads": 7,
    "num_key_value_heads": 7,
    "q_lora_rank": 45,
    "kv_lora_rank": 38,
    "qk_nope_head_dim": 22,
    "qk_rope_head_dim": 10,
    "v_head_dim": 19,
    "first_k_dense_replace": 1,
    "moe_intermediate_size": 293,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
}
SIGMOID = {"scoring_func": "sigmoid", "topk_method": "noaux_tc"}

GLM5 = (
    LATENT_SIZES
    | SIGMOID
    | {
        "num_hidden_layers": 5,
        "head_dim": 22,
        "index_topk": 40,
        "index_n_heads": 29,
        "index_head_dim": 22,
        "index_topk_freq": 3,
        "index_skip_topk_offset": 1,
        "index_topk_pattern": None,
        "indexer_rope_interleave": True,
        "indexer_types": ["full", "shared", "shared", "full", "shared"],
        "mlp_layer_types": ["dense", "sparse", "dense", "dense", "sparse"],
        "moe_layer_freq": 1,
        "moe_router_dtype": "float32",
        "num_nextn_predict_layers": 1,
        "rope_interleave": True,
        "rope_parameters": {"rope_type": "default", "rope_theta": 8000000},
        "routed_scaling_factor": 2.5,
    }
)

LINEAR, SPARSE = "linear_attention", "deepseek_sparse_attention"
GLM5_NEXT = (
    LATENT_SIZES
    | SIGMOID
    | {
        "num_hidden_layers": 4,
        "layer_types": [LINEAR, SPARSE, LINEAR, SPARSE],
        "mlp_layer_types": ["dense", "sparse", "sparse", "dense"],
        "indexer_types": 4 * ["full"],
        "linear_attn_config": {
            "num_heads": 5,
            "head_dim": 18,
            "gate_lower_bound": -5.0,
            "short_conv_kernel_size": 4,
            "kda_layers": [0, 2],
            "full_attn_layers": [1, 3],
        },
        "mhc": True,
        "hc_mult": 4,
        "hc_eps": 1e-3,
        "hc_sinkhorn_iters": 20,
        "head_dim": 0,
        "qk_rope_head_dim": 0,
        "mla_use_nope": True,
        "index_topk": 36,
        "index_n_heads": 29,
        "index_head_dim": 24,
        "index_kpool": 4,
        "index_kpool_compress": True,
        "index_kpool_always_select_tail": True,
        "indexer_rope_interleave": True,
        "num_nextn_predict_layers": 1,
        "routed_scaling_factor": 2.5,
        "swiglu_limit": 1.5,
        "pad_token_id": None,
    }
)
GLM5_NEXT_WRAPPER = {
    "model_type": "glm5_next",
    "tie_word_embeddings": False,
    "vision_config": {
        "depth": 1,
        "num_heads": 2,
        "patch_size": 2,
        "hidden_size": 16,
        "intermediate_size": 8,
        "out_hidden_size": 8,
        "projection_intermediate_size": 8,
    },
}

KIMI = (
    LATENT_SIZES
    | SIGMOID
    | {
        "head_dim": 10,
        "rope_theta": 50000.0,
        "rope_scaling": {
            "type": "yarn",
            "factor": 8.0,
            "beta_fast": 32.0,
            "beta_slow": 1.0,
            "mscale": 1.0,
            "mscale_all_dim": 1.0,
            "original_max_position_embeddings": 64,
        },
        "max_position_embeddings": 512,
        "routed_scaling_factor": 2.827,
    }
)
KIMI_WRAPPER = {
    "model_type": "kimi_k25",
    "tie_word_embeddings": False,
    "projection_hidden_size": 16,
    "vision_config": SMALL_TOWER | {"patch_size": 2, "pos_emb_height": 2, "pos_emb_width": 2},
}

MINIMAX_M2 = {
    "attn_type_list": [1, 1, 1],
    "intermediate_size": 293,
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "num_mtp_modules": 3,
    "qk_norm_type": "per_layer",
    "rope_theta": 5000000,
    "rotary_dim": 10,
    "scoring_func": "sigmoid",
    "shared_intermediate_size": 0,
    "use_qk_norm": True,
    "use_routing_bias": True,
    "bos_token_id": None,
    "eos_token_id": None,
}

QWEN3_NEXT = {
    "num_hidden_layers": 4,
    "head_dim": 24,
    "full_attention_interval": 3,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 18,
    "decoder_sparse_step": 1,
    "mlp_only_layers": [],
    "moe_intermediate_size": 293,
    "shared_expert_intermediate_size": 150,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "norm_topk_prob": True,
    "partial_rotary_factor": 0.25,
    "rope_theta": 5000000,
    "rope_scaling": None,
    "use_sliding_window": False,
}


def growing_rope(**more):
    fields = {
        "rope_type": "yarn",
        "type": "yarn",
        "rope_theta": 1e6,
        "factor": 64.0,
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "original_max_position_embeddings": 16,
        "llama_4_scaling_beta": 0.1,
    }
    return {"rope_parameters": fields | more, "max_position_embeddings": 1024, "pad_token_id": None}


MISTRAL3_WRAPPER = {
    "model_type": "mistral3",
    "tie_word_embeddings": False,
    "image_token_index": 1000,
    "vision_config": SMALL_TOWER | {"model_type": "pixtral", "head_dim": 8, "patch_size": 2},
}

MIMO = SIGMOID | {
    "head_dim": 24,
    "v_head_dim": 14,
    "num_attention_heads": 12,
    "num_key_value_heads": 2,
    "swa_head_dim": 24,
    "swa_v_head_dim": 14,
    "swa_num_attention_heads": 12,
    "swa_num_key_value_heads": 4,
    "rope_theta": 5000000,
    "swa_rope_theta": 10000,
    "partial_rotary_factor": 0.334,
    "hybrid_layer_pattern": [0, 1, 1],
    "sliding_window": 18,
    "sliding_window_size": 18,
    "attention_chunk_size": 18,
    "attention_value_scale": 0.707,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": False,
    "layernorm_epsilon": 0.01,
    "moe_layer_freq": [0, 1, 1],
    "moe_intermediate_size": 293,
    "n_routed_experts": 7,
    "num_experts_per_tok": 3,
    "n_shared_experts": None,
    "n_group": 1,
    "topk_group": 1,
    "routed_scaling_factor": None,
}

# Its lists go on to the layer that predicts a further token.
STEP = {
    "num_nextn_predict_layers": 1,
    "num_attention_groups": 2,
    "attention_other_setting": {
        "attention_type": SLIDING,
        "num_attention_heads": 10,
        "num_attention_groups": 2,
        "head_dim": 20,
    },
    "layer_types": [FULL, SLIDING, SLIDING, FULL],
    "sliding_window": 23,
    "rope_theta": [5e6, 1e4, 1e4, 5e6],
    "partial_rotary_factors": [0.5, 1.0, 1.0, 0.5],
    "rope_scaling": {
        "rope_type": "llama3",
        "factor": 2.0,
        "original_max_position_embeddings": 128,
        "low_freq_factor": 1.0,
        "high_freq_factor": 32.0,
    },
    "yarn_only_types": [FULL],
    "use_rope_layers": [],
    "use_head_wise_attn_gate": True,
    "moe_layers_enum": "1,2",
    "moe_num_experts": 7,
    "moe_top_k": 3,
    "moe_intermediate_size": 293,
    "share_expert_dim": 150,
    "moe_router_activation": "sigmoid",
    "moe_router_scaling_factor": 3.0,
    "use_moe_router_bias": True,
    "norm_expert_weight": True,
    "swiglu_limits": [0.0, 0.0, 0.7, 0.0],
    "swiglu_limits_shared": [0.9, 0.0, 1.1, 0.0],
}
STEP_WRAPPER = {
    "model_type": "step3p7",
    "vision_config": {"width": 16, "layers": 1, "heads": 2, "image_size": 8, "patch_size": 2},
}

# The last ratio is that of the layer that predicts a further token.
DEEPSEEK_V4 = {
    "num_hidden_layers": 4,
    "compress_ratios": [0, 4, 128, 4, 0],
    "num_nextn_predict_layers": 1,
    "num_attention_heads": 12,
    "num_key_value_heads": 1,
    "head_dim": 48,
    "qk_rope_head_dim": 6,
    "q_lora_rank": 45,
    "o_groups": 4,
    "o_lora_rank": 21,
    "sliding_window": 19,
    "index_topk": 7,
    "index_n_heads": 29,
    "index_head_dim": 20,
    "hc_mult": 4,
    "hc_eps": 1e-3,
    "hc_sinkhorn_iters": 20,
    "intermediate_size": 293,  # To transformers, another name for the next.
    "moe_intermediate_size": 293,
    "n_routed_experts": 7,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "num_hash_layers": 1,
    "norm_topk_prob": True,
    "scoring_func": "sqrtsoftplus",
    "topk_method": "noaux_tc",
    "routed_scaling_factor": 1.5,
    "swiglu_limit": 1.5,
    "rope_theta": 100,
    "compress_rope_theta": 1600,
    "rope_scaling": {
        "type": "yarn",
        "factor": 16,
        "beta_fast": 32,
        "beta_slow": 1,
        "original_max_position_embeddings": 64,
    },
    "max_position_embeddings": 1024,
}

QWEN4 = {
    "num_hidden_layers": 4,
    "layer_types": [LINEAR, FULL, LINEAR, FULL],
    "head_dim": 24,
    "linear_conv_kernel_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 18,
    "output_gate_type": "sigmoid",
    "moe_intermediate_size": 293,
    "shared_expert_intermediate_size": 150,
    "num_experts": 7,
    "num_experts_per_tok": 3,
    "hc_count": 4,
    "hc_lowrank": 23,
    "indexer_budget": 36,
    "indexer_compress_ratio": 4,
    "indexer_n_heads": 29,
    "indexer_kv_heads": 1,
    "indexer_head_dim": 20,
    "ple_layer_ids": [1, 3],
    "ple_embed_dim": 66,
    "ple_conv_kernel_size": 4,
    "ngram_size": 3,
    "heads_per_ngram": 3,
    "ngram_vocab_size_base": 100,
    "make_ngram_vocab_size_divisible_by": 8,
    "split_ngram_parts": 4,
    "eos_token_id": 0,  # Among the tokens of every test. N-grams start again after it.
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e4,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [1, 1, 1],
    },
}
QWEN4_WRAPPER = {
    "model_type": "qwen4_exp",
    "tie_word_embeddings": False,
    "vision_config": {
        "depth": 1,
        "num_heads": 2,
        "patch_size": 2,
        "hidden_size": 16,
        "intermediate_size": 8,
        "out_hidden_size": 74,
        "num_position_embeddings": 4,
    },
}

NEMOTRON = {
    "num_hidden_layers": 6,
    "hybrid_override_pattern": "ME*-ME",
    "layer_norm_epsilon": 0.01,
    "mamba_num_heads": 10,
    "mamba_head_dim": 14,
    "n_groups": 2,
    "ssm_state_size": 22,
    "conv_kernel": 4,
    "chunk_size": 32,
    "use_conv_bias": True,
    "use_mamba_kernels": False,
    "mlp_hidden_act": "relu2",
    "moe_latent_size": 39,
    "moe_intermediate_size": 293,
    "moe_shared_expert_intermediate_size": 150,
    "n_routed_experts": 7,
    "n_shared_experts": 1,
    "num_experts_per_tok": 3,
    "n_group": 1,
    "topk_group": 1,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "time_step_min": 1e-9,  # transformers would raise steps to it, but only in a prompt.
}

MINIMAX_M3 = {
    "hidden_act": "swigluoai",
    "swiglu_alpha": 1.702,
    "swiglu_limit": 1.5,
    "use_gemma_norm": True,
    "use_qk_norm": True,
    "qk_norm_type": "per_head",
    "rope_theta": 5000,
    "rotary_dim": 10,
    "partial_rotary_factor": 0.5,
    "intermediate_size": 293,
    "dense_intermediate_size": 421,
    "shared_intermediate_size": 150,
    "moe_layer_freq": [0, 1, 1],
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "scoring_func": "sigmoid",
    "use_routing_bias": True,
    "routed_scaling_factor": 2.0,
    "sparse_attention_config": {
        "use_sparse_attention": True,
        "sparse_attention_freq": [0, 1, 1],
        "sparse_num_index_heads": 2,
        "sparse_index_dim": 18,
        "sparse_block_size": 12,
        "sparse_topk_blocks": 3,
        "sparse_score_type": "max",
        "sparse_init_block": 0,
        "sparse_local_block": 1,
    },
    "bos_token_id": None,
    "eos_token_id": None,
}
MINIMAX_M3_WRAPPER = {
    "model_type": "minimax_m3_vl",
    "projector_hidden_size": 8,
    "vision_config": SMALL_TOWER | {"hidden_size": 24, "patch_size": 2},
}

KIMI_LINEAR = {
    "num_hidden_layers": 4,
    "num_attention_heads": 7,
    "num_key_value_heads": 7,
    "q_lora_rank": None,
    "kv_lora_rank": 38,
    "qk_nope_head_dim": 22,
    "qk_rope_head_dim": 10,
    "v_head_dim": 19,
    "mla_use_nope": True,
    "linear_attn_config": {
        "kda_layers": [1, 2, 4],
        "full_attn_layers": [3],
        "num_heads": 7,
        "head_dim": 18,
        "short_conv_kernel_size": 4,
    },
    "first_k_dense_replace": 1,
    "moe_layer_freq": 1,
    "moe_intermediate_size": 293,
    "moe_renormalize": True,
    "moe_router_activation_func": "sigmoid",
    "num_experts": 7,
    "num_experts_per_token": 3,
    "num_shared_experts": 1,
    "num_expert_group": 1,
    "topk_group": 1,
    "use_grouped_topk": True,
    "routed_scaling_factor": 2.446,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}


def published(model_type, config, dtype=torch.bfloat16, **more):
    return Recipe(model_type, config, dtype, own_keys=True, **more)


PUBLISHED = {
    "gpt_oss": published("gpt_oss", GPT_OSS),
    "gemma4": published("gemma4_text", GEMMA4, wrapper=GEMMA4_WRAPPER),
    "gemma4_moe": published("gemma4_text", GEMMA4 | GEMMA4_EXPERTS, wrapper=GEMMA4_WRAPPER),
    "glm_moe_dsa": published("glm_moe_dsa", GLM5),
    "glm5_next": published("glm5_next_text", GLM5_NEXT, wrapper=GLM5_NEXT_WRAPPER),
    "kimi_k25": published("kimi_k2", KIMI, wrapper=KIMI_WRAPPER),
    "minimax_m2": published("minimax_m2", MINIMAX_M2),
    "qwen3_next": published("qwen3_next", QWEN3_NEXT),
    "ministral3": published(
        "ministral3", growing_rope() | {"sliding_window": None}, wrapper=MISTRAL3_WRAPPER
    ),
    "mistral4": published(
        "mistral4",
        LATENT_SIZES | growing_rope(partial_rotary_factor=10 / 32) | {"head_dim": 32},
        wrapper=MISTRAL3_WRAPPER,
    ),
    "mimo_v2_flash": published("mimo_v2_flash", MIMO),
    "step3p7": published("step3p5", STEP, wrapper=STEP_WRAPPER),
    "deepseek_v4": published("deepseek_v4", DEEPSEEK_V4),
    "qwen4_exp": published("qwen4_exp_text", QWEN4, wrapper=QWEN4_WRAPPER),
    "nemotron_h": published("nemotron_h", NEMOTRON),
    "minimax_m3_vl": published("minimax_m3_vl_text", MINIMAX_M3, wrapper=MINIMAX_M3_WRAPPER),
    "kimi_linear": published("kimi_linear", KIMI_LINEAR),
}
