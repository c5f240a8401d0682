"""GLM-5.3-Flash and DeepSeek V4 as llama.cpp stores them. All their layers have experts here."""

from typing import Any

from tests.support.published import LINEAR, Config

Shapes = dict[str, tuple[int, ...]]

ARCHITECTURES = {"glm5_next_text": "glm5-next", "deepseek_v4": "deepseek4"}
STREAMS = 4
# Parts of the names of tensors that have several dimensions, and yet are not quantized.
FLOATS = ("hc_", "_ape", "conv1d")


def glm_attention(config: Config, layer: int) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    if config["layer_types"][layer] == LINEAR:
        dim = config["linear_attn_config"]["head_dim"]
        shapes: Shapes = {"attn_output": (hidden, heads * dim), "ssm_beta": (heads, hidden)}
        for part in "qkv":
            shapes[f"attn_{part}"] = (heads * dim, hidden)
            shapes[f"ssm_conv1d_{part}"] = (heads * dim, 1, 4)
        for part in "fg":
            shapes |= {f"ssm_{part}_a": (dim, hidden), f"ssm_{part}_b": (heads * dim, dim)}
        return shapes | {"ssm_a": (heads,), "ssm_dt.bias": (heads * dim,), "ssm_norm": (dim,)}
    query, latent, dim = config["q_lora_rank"], config["kv_lora_rank"], config["v_head_dim"]
    index = config["index_head_dim"]
    return {
        "attn_q_a": (query, hidden),
        "attn_q_a_norm": (query,),
        "attn_q_b": (heads * dim, query),
        "attn_kv_a_mqa": (latent, hidden),
        "attn_kv_a_norm": (latent,),
        "attn_k_b": (heads, latent, dim),
        "attn_v_b": (heads, dim, latent),
        "attn_output": (hidden, heads * dim),
        "indexer.k_norm": (index,),
        "indexer.k_norm.bias": (index,),
        "indexer.proj": (config["index_n_heads"], hidden),
        "indexer.attn_k": (index, hidden),
        "indexer.attn_q_b": (config["index_n_heads"] * index, query),
        "indexer_compressor_gate": (index, hidden),
        "indexer_compressor_ape": (config["index_kpool"], index),
    }


def v4_attention(config: Config, layer: int) -> Shapes:
    hidden, heads, dim = config["hidden_size"], config["num_attention_heads"], config["head_dim"]
    query, inner = config["q_lora_rank"], config["o_groups"] * config["o_lora_rank"]
    shapes: Shapes = {
        "attn_sinks": (heads,),
        "attn_q_a": (query, hidden),
        "attn_q_a_norm": (query,),
        "attn_q_b": (heads * dim, query),
        "attn_kv": (dim, hidden),
        "attn_kv_a_norm": (dim,),
        "attn_output_a": (inner, heads * dim // config["o_groups"]),
        "attn_output_b": (hidden, inner),
    }
    ratio, compressors = config["compress_ratios"][layer], {"attn": dim}
    if ratio == 4:
        compressors["indexer"] = config["index_head_dim"]
        shapes["indexer.proj"] = (config["index_n_heads"], hidden)
        shapes["indexer.attn_q_b"] = (config["index_n_heads"] * config["index_head_dim"], query)
    for name, size in compressors.items():
        rows = 2 * size if ratio == 4 else size
        parts = {
            "kv": (rows, hidden),
            "gate": (rows, hidden),
            "ape": (ratio, rows),
            "norm": (size,),
        }
        shapes |= {f"{name}_compressor_{part}": shape for part, shape in parts.items()}
    return shapes


def layer_shapes(config: Config, layer: int) -> Shapes:
    hidden, count = config["hidden_size"], config["n_routed_experts"]
    width, mixes = config["moe_intermediate_size"], STREAMS * (2 + STREAMS)
    attention = v4_attention if config["model_type"] == "deepseek_v4" else glm_attention
    shapes = attention(config, layer)
    shapes |= {"ffn_gate_inp": (count, hidden), "exp_probs_b.bias": (count,)}
    for part, shape in {
        "gate": (width, hidden),
        "up": (width, hidden),
        "down": (hidden, width),
    }.items():
        shapes |= {f"ffn_{part}_shexp": shape, f"ffn_{part}_exps": (count, *shape)}
    for branch in ("attn", "ffn"):
        shapes |= {f"{branch}_norm": (hidden,), f"hc_{branch}_fn": (mixes, STREAMS * hidden)}
        shapes |= {f"hc_{branch}_base": (mixes,), f"hc_{branch}_scale": (3,)}
    return shapes


def tensor_shapes(config: Config) -> Shapes:
    """Those of the layers, and what makes the head's input from the streams."""
    shapes = {
        f"blk.{layer}.{name}": shape
        for layer in range(config["num_hidden_layers"])
        for name, shape in layer_shapes(config, layer).items()
    }
    if config["model_type"] == "deepseek_v4":
        shapes["output_hc_fn"] = (STREAMS, STREAMS * config["hidden_size"])
        shapes |= {"output_hc_base": (STREAMS,), "output_hc_scale": (1,)}
    return shapes


def metadata(config: Config) -> dict[str, Any]:
    """By the keys that follow the architecture's name."""
    layers = config["num_hidden_layers"]
    common = {
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.indexer.head_count": config["index_n_heads"],
        "attention.indexer.key_length": config["index_head_dim"],
        "attention.indexer.top_k": config["index_topk"],
        "rope.dimension_count": config["qk_rope_head_dim"],
        "expert_shared_count": 1,
        "expert_weights_scale": 1.5,
        "expert_weights_norm": True,
        "swiglu_clamp_exp": layers * [10.0],
        "hyper_connection.count": STREAMS,
        "hyper_connection.sinkhorn_iterations": 20,
        "hyper_connection.epsilon": 1e-6,
    }
    if config["model_type"] == "deepseek_v4":
        return common | {
            "attention.sliding_window": config["sliding_window"],
            "attention.output_group_count": config["o_groups"],
            "attention.output_lora_rank": config["o_lora_rank"],
            "attention.compress_ratios": config["compress_ratios"],
            "attention.compress_rope_freq_base": 16e4,
            "expert_gating_func": 4,
            "hash_layer_count": 0,
        }
    return common | {
        "attention.head_count_kv": [int(kind != LINEAR) for kind in config["layer_types"]],
        "attention.key_length": config["kv_lora_rank"],
        "attention.value_length": config["kv_lora_rank"],
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"],
        "attention.value_length_mla": config["v_head_dim"],
        "attention.layer_norm_epsilon": 1e-6,
        "attention.indexer.kpool": config["index_kpool"],
        "attention.indexer.kpool_select_tail": True,
        "ssm.conv_kernel": 4,
        "kda.head_dim": config["linear_attn_config"]["head_dim"],
        "kda.gate_lower_bound": config["linear_attn_config"]["gate_lower_bound"],
    }
