"""The families that transformers lacks, written tensor by tensor as their publishers do.

llama.cpp is their reference. It reads the same files, and so also checks these names and shapes.
"""

import json

import safetensors.torch
import tokenizers
import torch

from tests.e2e.checkpoints import Recipe
from tests.e2e.published import DEEPSEEK_V4, KIMI_LINEAR

# Many of these differ only in case, accents, compatibility forms or white space.
WORDS = ["the", " the", "The", " THE\n", "thé", "ﬁn", "fin", "Ｆｉｎ", "  ", "\r\n", "a  b", "a\tb"]
WORDS += ["İ", "ß", "ẞ", "\u0301", "\u3000", "\u2028x", "①", "한", "\ufffd", "Σ", "σ"]

# Its formats need sizes that are multiples of 32.
DEEPSEEK_V41 = {key: value for key, value in DEEPSEEK_V4.items() if key != "num_hash_layers"} | {
    "vocab_size": 256 + len(WORDS),
    "hidden_size": 96,
    "moe_intermediate_size": 288,
    "head_dim": 32,
    "q_lora_rank": 64,
    "o_lora_rank": 96,
    "index_head_dim": 32,
    "num_hidden_layers": 7,
    "compress_ratios": [0, 2, 2, 2, 1, 1, 1, 0],
    "kv_source_layer_ids": [1, 4],
    "index_source_layer_ids": [1, 3, 4, 5],
    "candidate_source_layer_id": 4,
    "candidate_topk_blocks": 8,
    "candidate_block_size": 3,
    "engram_layer_ids": [1, 5],
    "engram_max_ngram_size": 4,
    "engram_n_heads": 2,
    "engram_head_dim": 64,
    "engram_vocab_size": 100,
    "engram_num_embeddings": [660, 864],
    "engram_pad_token_id": 65,
    "engram_compressed_vocab_size": 234,  # As the converter of llama.cpp counts them.
    "hidden_act": "silu",
}

KIMI_K3 = KIMI_LINEAR | {
    "num_hidden_layers": 5,
    "linear_attn_config": KIMI_LINEAR["linear_attn_config"]
    | {"full_attn_layers": [3, 5], "gate_lower_bound": -5.0, "use_full_rank_gate": True},
    "q_lora_rank": 45,
    "mla_use_output_gate": True,
    "attn_res_block_size": 2,
    "hidden_act": "situ",
    "activation_situ_beta": 1.5,
    "activation_situ_linear_beta": 2.5,
    "routed_expert_hidden_size": 39,
    "latent_moe_use_norm": True,
    "num_shared_experts": 2,
    "routed_scaling_factor": 1.0,
}


class Tensors(dict):
    """Random values of the sizes that `random_model` gives."""

    def __init__(self, seed):
        self.generator = torch.Generator().manual_seed(seed)

    def noise(self, name, *shape, scale=0.3, mean=0.0):
        self[name] = scale * torch.randn(shape, generator=self.generator) + mean

    def linear(self, module, rows, columns):
        self.noise(f"{module}.weight", rows, columns, scale=columns**-0.5)

    def norm(self, module, size):
        self.noise(f"{module}.weight", size, mean=1)

    def mlp(self, module, width, hidden, names=("w1", "w3", "w2")):
        for name, shape in zip(names, [(width, hidden)] * 2 + [(hidden, width)], strict=True):
            self.linear(f"{module}.{name}", *shape)

    def save(self, folder, config):
        folder.mkdir(exist_ok=True)
        (folder / "config.json").write_text(json.dumps(config))
        safetensors.torch.save_file(self, folder / "model.safetensors", {"format": "pt"})
        return folder


def write_tokenizer(folder):
    byte_level = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    words = [byte_level.pre_tokenize_str(word)[0][0] for word in WORDS]
    vocabulary = {token: i for i, token in enumerate(sorted(byte_level.alphabet()) + words)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = byte_level
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))


def add_v41_attention(tensors, at, layer, c):
    hidden, dim, latent = c["hidden_size"], c["head_dim"], c["q_lora_rank"]
    heads, groups, index_dim = c["num_attention_heads"], c["o_groups"], c["index_head_dim"]
    tensors.noise(f"{at}.attn_sink", heads, scale=1)
    tensors.linear(f"{at}.wq_a", latent, hidden)
    tensors.norm(f"{at}.q_norm", latent)
    tensors.linear(f"{at}.wq_b", heads * dim, latent)
    tensors.linear(f"{at}.wkv", dim, hidden)
    tensors.norm(f"{at}.kv_norm", dim)
    tensors.linear(f"{at}.wo_a", groups * c["o_lora_rank"], heads // groups * dim)
    tensors.linear(f"{at}.wo_b", hidden, groups * c["o_lora_rank"])
    if layer in c["kv_source_layer_ids"]:
        tensors.linear(f"{at}.compressor.wkv", dim, hidden)
        tensors.norm(f"{at}.compressor.norm", dim)
        if c["compress_ratios"][layer] > 1:
            tensors.linear(f"{at}.compressor.wgate", dim, hidden)
        tensors.linear(f"{at}.indexer.wk", index_dim, dim)
        tensors.norm(f"{at}.indexer.k_norm", index_dim)
    if layer in c["index_source_layer_ids"]:
        tensors.linear(f"{at}.indexer.wq_b", c["index_n_heads"] * index_dim, latent)
        tensors.linear(f"{at}.indexer.weights_proj", c["index_n_heads"], hidden)


def add_v41_engram(tensors, at, rows, c):
    hidden, streams, width = c["hidden_size"], c["hc_mult"], c["engram_head_dim"]
    heads = (c["engram_max_ngram_size"] - 1) * c["engram_n_heads"]
    tensors.linear(f"{at}.wkv", (streams + 1) * hidden, heads * width)
    tensors.noise(f"{at}.q_weight", streams, hidden, mean=1)
    tensors.noise(f"{at}.k_weight", streams, hidden, mean=1)
    tensors.noise(f"{at}.embed.weight", rows, width, scale=32)
    tensors[f"{at}.embed.weight"] = tensors[f"{at}.embed.weight"].to(torch.float8_e4m3fn)
    exponents = torch.randint(120, 124, (rows, width // 32), generator=tensors.generator)
    tensors[f"{at}.embed.scale"] = exponents.to(torch.uint8).view(torch.float8_e8m0fnu)


def write_deepseek_v41(recipe, folder, seed):
    """Only its tables are quantized."""
    config = recipe.fields()
    c = config["text_config"]
    hidden, streams, width = c["hidden_size"], c["hc_mult"], c["moe_intermediate_size"]
    tables = dict(zip(c["engram_layer_ids"], c["engram_num_embeddings"], strict=True))
    tensors = Tensors(seed)
    tensors.noise("embed.weight", c["vocab_size"], hidden, scale=1)
    tensors.linear("head", c["vocab_size"], hidden)
    tensors.norm("norm", hidden)
    for layer in range(c["num_hidden_layers"]):
        at = f"layers.{layer}"
        for branch in ("attn", "ffn"):
            tensors.norm(f"{at}.{branch}_norm", hidden)
            weights = streams * (2 + streams)
            tensors.noise(f"{at}.hc_{branch}_fn", weights, streams * hidden, scale=0.05)
            tensors.noise(f"{at}.hc_{branch}_base", weights)
            tensors.noise(f"{at}.hc_{branch}_scale", 3, mean=1)
        add_v41_attention(tensors, f"{at}.attn", layer, c)
        tensors.linear(f"{at}.ffn.gate", c["n_routed_experts"], hidden)
        tensors.noise(f"{at}.ffn.gate.bias", c["n_routed_experts"])
        tensors.noise(f"{at}.ffn.gate.bias_vl", c["n_routed_experts"])
        tensors.mlp(f"{at}.ffn.shared_experts", width, hidden)
        for expert in range(c["n_routed_experts"]):
            tensors.mlp(f"{at}.ffn.experts.{expert}", width, hidden)
        if layer in tables:
            add_v41_engram(tensors, f"{at}.engram", tables[layer], c)
    tensors.save(folder, config)
    write_tokenizer(folder)
    return folder


def add_k3_delta(tensors, at, c):
    hidden, sizes = c["hidden_size"], c["linear_attn_config"]
    heads, dim = sizes["num_heads"], sizes["head_dim"]
    for part in "qkv":
        tensors.linear(f"{at}.{part}_proj", heads * dim, hidden)
        tensors.noise(f"{at}.{part}_conv1d.weight", heads * dim, 1, 4, scale=0.5)
    tensors.linear(f"{at}.b_proj", heads, hidden)
    tensors.linear(f"{at}.f_a_proj", dim, hidden)
    tensors.linear(f"{at}.f_b_proj", heads * dim, dim)
    tensors.linear(f"{at}.g_proj", heads * dim, hidden)
    tensors.noise(f"{at}.A_log", dim)  # As published, it has more values than there are heads.
    tensors.noise(f"{at}.dt_bias", heads * dim, scale=2, mean=-3)
    tensors.norm(f"{at}.o_norm", dim)
    tensors.linear(f"{at}.o_proj", hidden, heads * dim)


def add_k3_attention(tensors, at, c):
    hidden, heads, latent = c["hidden_size"], c["num_attention_heads"], c["kv_lora_rank"]
    key, shared, value = c["qk_nope_head_dim"], c["qk_rope_head_dim"], c["v_head_dim"]
    tensors.linear(f"{at}.q_a_proj", c["q_lora_rank"], hidden)
    tensors.norm(f"{at}.q_a_layernorm", c["q_lora_rank"])
    tensors.linear(f"{at}.q_b_proj", heads * (key + shared), c["q_lora_rank"])
    tensors.linear(f"{at}.kv_a_proj_with_mqa", latent + shared, hidden)
    tensors.norm(f"{at}.kv_a_layernorm", latent)
    tensors.linear(f"{at}.kv_b_proj", heads * (key + value), latent)
    tensors.linear(f"{at}.g_proj", heads * value, hidden)
    tensors.linear(f"{at}.o_proj", hidden, heads * value)


def write_kimi_k3(recipe, folder, seed):
    config = recipe.fields()
    c = config["text_config"]
    hidden, width = c["hidden_size"], c["moe_intermediate_size"]
    latent, plain = c["routed_expert_hidden_size"], ("gate_proj", "up_proj", "down_proj")
    tensors = Tensors(seed)

    def add_connection(module):
        tensors.norm(f"{module}_res_norm", hidden)
        tensors.linear(f"{module}_res_proj", 1, hidden)

    model = "language_model.model"
    tensors.noise(f"{model}.embed_tokens.weight", c["vocab_size"], hidden, scale=1)
    tensors.linear("language_model.lm_head", c["vocab_size"], hidden)
    tensors.norm(f"{model}.norm", hidden)
    tensors.linear("vision_tower.patch_embed.proj", 3, 5)
    add_connection(f"{model}.output_attn")
    for layer in range(c["num_hidden_layers"]):
        at = f"{model}.layers.{layer}"
        tensors.norm(f"{at}.input_layernorm", hidden)
        tensors.norm(f"{at}.post_attention_layernorm", hidden)
        add_connection(f"{at}.self_attention")
        add_connection(f"{at}.mlp")
        linear = layer + 1 in c["linear_attn_config"]["kda_layers"]
        (add_k3_delta if linear else add_k3_attention)(tensors, f"{at}.self_attn", c)
        if layer < c["first_k_dense_replace"]:
            tensors.mlp(f"{at}.mlp", c["intermediate_size"], hidden, plain)
            continue
        at += ".block_sparse_moe"
        tensors.linear(f"{at}.gate", c["num_experts"], hidden)
        tensors.noise(f"{at}.gate.e_score_correction_bias", c["num_experts"])
        tensors.linear(f"{at}.routed_expert_down_proj", latent, hidden)
        tensors.norm(f"{at}.routed_expert_norm", latent)
        tensors.linear(f"{at}.routed_expert_up_proj", hidden, latent)
        tensors.mlp(f"{at}.shared_experts", c["num_shared_experts"] * width, hidden, plain)
        for expert in range(c["num_experts"]):
            tensors.mlp(f"{at}.experts.{expert}", width, latent)
    return tensors.save(folder, config)


UNPORTED = {
    "deepseek_v41": Recipe(
        "deepseek_v41_text",
        DEEPSEEK_V41,
        wrapper={"model_type": "deepseek_v41", "architectures": ["DeepseekV41ForCausalLM"]},
        writer=write_deepseek_v41,
    ),
    "kimi_k3": Recipe(
        "kimi_linear",
        KIMI_K3,
        wrapper={"model_type": "kimi_k3", "architectures": ["KimiK3ForConditionalGeneration"]},
        writer=write_kimi_k3,
    ),
}
