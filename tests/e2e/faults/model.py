"""A tiny checkpoint with an adapter, and requests whose answers show any change in arithmetic."""

import json
import random
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file

HIDDEN, WIDTH, VOCABULARY, LAYERS, RANK = 64, 384, 512, 3, 4
CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN,
    "intermediate_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 6,
    "num_key_value_heads": 6,
    "head_dim": 16,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 32768,
}
LINEARS = {f"self_attn.{name}_proj": (96, HIDDEN) for name in "qkv"} | {
    "self_attn.o_proj": (HIDDEN, 96),
    "mlp.gate_proj": (WIDTH, HIDDEN),
    "mlp.up_proj": (WIDTH, HIDDEN),
    "mlp.down_proj": (HIDDEN, WIDTH),
}


@dataclass(frozen=True)
class Model:
    folder: Path
    adapter: Path

    @property
    def flags(self):
        return ["--lora-modules", f"tuned={self.adapter}", "--max-lora-rank", RANK, "--threads", 1]


def write_model(root, seed=0):
    """Uses no torch, whose import takes longer than a test."""
    generator = np.random.default_rng(seed)

    def matrix(rows, columns):
        return (generator.normal(size=(rows, columns)) / columns**0.5).astype(np.float32)

    ones = np.ones(HIDDEN, np.float32)
    weights = {
        "model.embed_tokens.weight": 8 * matrix(VOCABULARY, HIDDEN),
        "model.norm.weight": ones,
        "lm_head.weight": 2 * matrix(VOCABULARY, HIDDEN),
    }
    factors = {}
    for layer in (f"model.layers.{index}" for index in range(LAYERS)):
        weights[f"{layer}.input_layernorm.weight"] = ones
        weights[f"{layer}.post_attention_layernorm.weight"] = ones
        for name, (rows, columns) in LINEARS.items():
            weights[f"{layer}.{name}.weight"] = matrix(rows, columns)
            factors[f"base_model.model.{layer}.{name}.lora_A.weight"] = matrix(RANK, columns)
            factors[f"base_model.model.{layer}.{name}.lora_B.weight"] = matrix(rows, RANK)

    model = Model(root / "model", root / "adapter")
    model.folder.mkdir(parents=True, exist_ok=True)
    (model.folder / "config.json").write_text(json.dumps(CONFIG))
    save_file(weights, model.folder / "model.safetensors")
    model.adapter.mkdir(exist_ok=True)
    targets = [name.split(".")[1] for name in LINEARS]
    lora = {"peft_type": "LORA", "r": RANK, "lora_alpha": 2, "target_modules": targets}
    (model.adapter / "adapter_config.json").write_text(json.dumps(lora))
    save_file(factors, model.adapter / "adapter_model.safetensors")
    return model


PENALTIES = {"repetition_penalty": 1.3, "presence_penalty": 0.4, "frequency_penalty": 0.2}
KINDS = [
    {"sampling": {"temperature": 0}, "prompt_logprobs": 2},
    {"sampling": {"temperature": 0.9, "top_p": 0.95, "seed": 7} | PENALTIES, "n": 2},
    {"sampling": {"temperature": 0} | PENALTIES, "model": "tuned"},
    {"sampling": {"temperature": 1.1, "top_k": 50, "seed": 8}, "model": "tuned"},
]


def requests(prompt_tokens, max_tokens, count=4):
    """Greedy and sampled ones, with and without penalties and the adapter."""
    made = []
    for index in range(count):
        ids = random.Random(index).choices(range(VOCABULARY), k=prompt_tokens + index)
        common = {"prompt": {"token_ids": {"ids": ids}}, "ignore_eos": True, "logprobs": 3}
        made.append(common | {"max_tokens": max_tokens} | KINDS[index % len(KINDS)])
    return made
