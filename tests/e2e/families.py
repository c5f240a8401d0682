"""Small checkpoints of all families. The plainest are in DENSE, and the others in FAMILIES.

Tests of other features take a recipe from FAMILIES and change the sizes that they need.
"""

import json
import shutil

import safetensors.torch
import torch

from tests.e2e.checkpoints import Recipe, edit_json
from tests.e2e.published import PUBLISHED


def heads(query, kv, size):
    return {"num_attention_heads": query, "num_key_value_heads": kv, "head_dim": size}


def rope(kind, theta=10000.0, **parameters):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": theta, **parameters}}


# Three atoms to an expert, of which the last is short.
EXPERTS = {"moe_intermediate_size": 293, "num_experts_per_tok": 3}
GROUPED = EXPERTS | {
    "n_routed_experts": 12,
    "n_group": 4,
    "topk_group": 2,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 1,
}
HYBRID = heads(6, 2, 24) | {
    "num_hidden_layers": 4,
    "layer_types": ["linear_attention", "linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 20,
    "linear_value_head_dim": 18,
}
LATENT = GROUPED | {
    "num_attention_heads": 7,
    "num_key_value_heads": 7,
    "q_lora_rank": 45,
    "kv_lora_rank": 38,
    "qk_nope_head_dim": 21,
    "qk_rope_head_dim": 10,
    "head_dim": 10,
    "v_head_dim": 19,
    "max_position_embeddings": 512,
}
YARN = rope(
    "yarn", factor=4.0, original_max_position_embeddings=128, mscale=1.0, mscale_all_dim=1.0
)
# With few heads, many positions would tie at a score of zero, which transformers settles at will.
INDEXER = {"index_topk": 40, "index_n_heads": 29, "index_head_dim": 22}
NO_PADDING = {"pad_token_id": None}
# Phi3Config counts the rope's factors by the hidden size over the heads, whatever head_dim says.
PHI = heads(6, 2, 16) | {
    "hidden_size": 98,
    "partial_rotary_factor": 0.75,
    "original_max_position_embeddings": 512,
    "sliding_window": 37,
}
PHI_FACTORS = {
    "short_factor": [1, 1.1, 1.35, 1.9, 2.4, 2.85],
    "long_factor": [1.2, 2.5, 7, 19, 43, 64],
}

FAMILIES = {
    "glm4": Recipe("glm4", heads(12, 2, 20) | NO_PADDING, torch.bfloat16),
    "mixtral": Recipe(
        "mixtral",
        heads(16, 8, 10) | {"num_local_experts": 5, "num_experts_per_tok": 2},
        torch.bfloat16,
        many_files=True,
        old_spelling=True,
    ),
    "qwen3_moe": Recipe(
        "qwen3_moe",
        heads(7, 7, 12) | EXPERTS | {"num_experts": 11, "mlp_only_layers": [1]},
        torch.float16,
    ),
    "glm4_moe": Recipe("glm4_moe", GROUPED | {"use_qk_norm": True, "n_shared_experts": 2}),
    "qwen3_5": Recipe("qwen3_5_text", HYBRID | {"tie_word_embeddings": True}, torch.bfloat16),
    "qwen3_5_moe": Recipe(
        "qwen3_5_moe_text",
        HYBRID | EXPERTS | {"num_experts": 7, "shared_expert_intermediate_size": 150},
        fused_experts=True,
    ),
    "deepseek_v3": Recipe("deepseek_v3", LATENT | YARN, torch.bfloat16, old_spelling=True),
    "deepseek_v32": Recipe("deepseek_v32", LATENT | YARN | INDEXER),
    "phi3": Recipe(
        "phi3",
        PHI | rope("longrope", **PHI_FACTORS) | NO_PADDING | {"tie_word_embeddings": True},
        torch.bfloat16,
        old_spelling=True,
    ),
} | PUBLISHED

# The other families, as plain as they come.
DENSE = {
    "llama": Recipe("llama", {"hidden_size": 78, "attention_bias": True}),
    "mistral": Recipe("mistral", heads(5, 1, 16) | {"sliding_window": 7}, torch.float16),
    "qwen2": Recipe("qwen2", dtype=torch.bfloat16),
    "qwen3": Recipe("qwen3", heads(4, 2, 64) | {"tie_word_embeddings": True}, torch.bfloat16),
}

BAILING_NAMES = {
    "model.embed_tokens": "model.word_embeddings",
    "self_attn.q_norm": "attention.query_layernorm",
    "self_attn.k_norm": "attention.key_layernorm",
    "self_attn.o_proj": "attention.dense",
    "e_score_correction_bias": "expert_bias",
}


def rewrite_tensors(folder, change):
    path = folder / "model.safetensors"
    tensors = change(safetensors.torch.load_file(path))
    safetensors.torch.save_file(tensors, path, {"format": "pt"})


def as_bailing(source, folder):
    """Writes a glm4_moe checkpoint as its twin, bailing_moe, which transformers lacks."""

    def rename(tensors):
        for query in [name for name in tensors if ".q_proj." in name]:
            parts = [tensors.pop(query.replace("q_proj", f"{kind}_proj")) for kind in "qkv"]
            fused = query.replace("self_attn.q_proj", "attention.query_key_value")
            tensors[fused] = torch.cat(parts)
        for old, new in BAILING_NAMES.items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        return tensors

    shutil.copytree(source, folder, dirs_exist_ok=True)
    rewrite_tensors(folder, rename)
    config = json.loads((folder / "config.json").read_text())
    rotary = config.pop("rope_parameters")
    config |= {
        "model_type": "bailing_moe",
        "architectures": ["BailingMoeV2ForCausalLM"],
        "num_experts": config.pop("n_routed_experts"),
        "num_shared_experts": config.pop("n_shared_experts"),
        "use_qkv_bias": config.pop("attention_bias"),
        "rope_theta": rotary["rope_theta"],
        "partial_rotary_factor": rotary["partial_rotary_factor"],
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def as_ling_1t(source, folder):
    """Likewise, but its config counts the channels that are rotated."""
    path = as_bailing(source, folder) / "config.json"
    config = json.loads(path.read_text())
    config["rotary_dim"] = int(config["head_dim"] * config.pop("partial_rotary_factor"))
    path.write_text(json.dumps(config))
    return folder


def as_multimodal(source, folder, prefix="model.language_model.", tower="model.visual."):
    """Writes a text-only Qwen3.5 checkpoint as they are published: inside a larger model."""

    def nest(tensors):
        nested = {name.replace("model.", prefix, 1): tensor for name, tensor in tensors.items()}
        return nested | {
            name: torch.ones(3, 5) for name in [tower + "pos_embed.weight", "mtp.fc.weight"]
        }

    shutil.copytree(source, folder, dirs_exist_ok=True)
    rewrite_tensors(folder, nest)
    text = json.loads((folder / "config.json").read_text())
    text["rope_parameters"] |= {"mrope_interleaved": True, "mrope_section": [1, 1, 1]}
    config = {
        "model_type": text["model_type"].removesuffix("_text"),
        "architectures": [
            text.pop("architectures")[0].replace("CausalLM", "ConditionalGeneration")
        ],
        "tie_word_embeddings": text.pop("tie_word_embeddings"),
        "text_config": text,
    }
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def as_saved_again(source, folder):
    return as_multimodal(source, folder, tower="model.language_model.visual.")


def as_nested_again(source, folder):
    prefix = "model." + 3 * "language_model."
    return as_multimodal(source, folder, prefix, tower="model.language_model.visual.")


def with_prediction_layer(source, folder):
    """Adds a layer for multi-token prediction, as DeepSeek's and GLM's checkpoints have."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    layers = json.loads((folder / "config.json").read_text())["num_hidden_layers"]
    extra = {f"model.layers.{layers}.eh_proj.weight": torch.ones(3, 5)}
    rewrite_tensors(folder, lambda tensors: tensors | extra)
    edit_json(folder / "config.json", num_nextn_predict_layers=1)
    return folder


def with_uncounted_prediction_layer(source, folder):
    edit_json(with_prediction_layer(source, folder) / "config.json", num_nextn_predict_layers=0)
    return folder


def as_kimi_k2(source, folder):
    shutil.copytree(source, folder, dirs_exist_ok=True)
    edit_json(folder / "config.json", model_type="kimi_k2")
    return folder


def as_step_3_5(source, folder):
    """Step 3.7 without its vision tower."""

    def is_text(name):
        return name.startswith(("model.", "lm_head."))

    shutil.copytree(source, folder, dirs_exist_ok=True)
    rewrite_tensors(folder, lambda tensors: {k: v for k, v in tensors.items() if is_text(k)})
    text = json.loads((folder / "config.json").read_text())["text_config"]
    (folder / "config.json").write_text(
        json.dumps(text | {"architectures": ["Step3p5ForCausalLM"]})
    )
    return folder


def as_moonshot_names_it(source, folder):
    """transformers saves Kimi K2.5's layers under the name of its vision tower's."""

    def rename(tensors):
        assert "language_model.model.blocks.0.input_layernorm.weight" in tensors
        return {k.replace("model.blocks.", "model.layers."): v for k, v in tensors.items()}

    shutil.copytree(source, folder, dirs_exist_ok=True)
    rewrite_tensors(folder, rename)
    edit_json(folder / "config.json", architectures=["KimiK25ForConditionalGeneration"])
    return folder


def as_deepseek_names_it(source, folder):
    """transformers saves V4 with some of its publisher's names. These are the rest."""
    parts = {
        "model.": "",
        "embed_tokens": "embed",
        "hc_head.hc_": "hc_head_",
        ".attn.norm.": ".attn.kv_norm.",
    }

    def rename(tensors):
        for old, new in parts.items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        assert {"head.weight", "hc_head_fn", "layers.1.attn.indexer.compressor.ape"} < set(tensors)
        table = "layers.0.ffn.gate.tid2eid"
        return tensors | {table: tensors[table].int(), "mtp.0.enorm.weight": torch.ones(3)}

    shutil.copytree(source, folder, dirs_exist_ok=True)
    rewrite_tensors(folder, rename)
    return folder


def with_one_rope_object(source, folder):
    """As transformers saves Step's config by way of its publisher's own class."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    text = json.loads((folder / "config.json").read_text())["text_config"]
    text["rope_parameters"] = text.pop("rope_scaling") | {"rope_theta": text.pop("rope_theta")}
    edit_json(folder / "config.json", text_config=text | {"use_qk_norm": False})
    return folder


def with_experts_apart(source, folder):
    """As ModelOpt writes Gemma 4's, and with the leftovers of a quantized attention."""

    def unstack(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            layer, _, kind = name.rpartition(".experts.")
            for expert, matrix in enumerate(tensors.pop(name)):
                kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
                for key, part in zip(kinds, matrix.chunk(len(kinds)), strict=True):
                    tensors[f"{layer}.moe.experts.{expert}.{key}.weight"] = part.clone()
            for leftover in ("k_proj.k_bias", "q_proj.output_scale", "prob_output_scale"):
                tensors[f"{layer}.self_attn.{leftover}"] = torch.zeros(1)
        return tensors

    shutil.copytree(source, folder, dirs_exist_ok=True)
    rewrite_tensors(folder, unstack)
    return folder
