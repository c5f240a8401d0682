"""Quantized checkpoints, each with a float twin that holds what its tool reads back."""

import dataclasses
import functools
import re
import shutil

import safetensors.torch
import torch

from tests.e2e.checkpoints import ODD_SIZES, Recipe, edit_json, random_tokens, write_checkpoint
from tests.e2e.families import FAMILIES, heads
from tests.e2e.logits import Subject, load_reference

TWO_LAYERS = {"num_hidden_layers": 2}
# With groups of 64, an atom is two heads and so lies across KV groups, and the MLP's last is short.
GROUPED_SIZES = TWO_LAYERS | {"hidden_size": 192, "vocab_size": 216, "intermediate_size": 448}
BIASES = {"attention_bias": True, "mlp_bias": True}


def resized(family, **sizes):
    recipe = FAMILIES[family]
    config = recipe.config | GROUPED_SIZES | sizes
    return dataclasses.replace(
        recipe, config=config, many_files=False, fused_experts=False, old_spelling=False
    )


HYBRID = heads(6, 2, 32) | {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 24,
    "linear_value_head_dim": 32,
}
LATENT = {
    "q_lora_rank": 128,
    "kv_lora_rank": 128,
    "qk_nope_head_dim": 64,
    "qk_rope_head_dim": 32,
    "head_dim": 32,
    "v_head_dim": 64,
    "index_head_dim": 32,
    "index_topk": 20,
}
EXPERTS = {"moe_intermediate_size": 320}

MODELS = {
    "odd": Recipe("qwen2", TWO_LAYERS),
    "dense": Recipe("llama", GROUPED_SIZES | heads(6, 2, 32) | BIASES),
    "tied": Recipe("qwen3", GROUPED_SIZES | heads(6, 2, 32) | {"tie_word_embeddings": True}),
    # Groups of 16 fit, and none of 32.
    "narrow": Recipe(
        "qwen2", TWO_LAYERS | heads(5, 1, 16) | {"hidden_size": 80, "intermediate_size": 400}
    ),
    "wide": Recipe("qwen3", GROUPED_SIZES | heads(6, 2, 32) | {"vocab_size": 224}),
    "fused": resized("glm4", **heads(6, 2, 32)),
    "experts": resized(
        "qwen3_moe", **heads(6, 2, 32), **EXPERTS, num_experts=5, mlp_only_layers=[]
    ),
    "hybrid": resized(
        "qwen3_5_moe", **HYBRID, **EXPERTS, num_experts=4, shared_expert_intermediate_size=192
    ),
    "latent": resized("deepseek_v32", **LATENT, **EXPERTS, n_routed_experts=8),
    "odd-latent": FAMILIES["deepseek_v3"],
}
MODELS["stacked"] = dataclasses.replace(MODELS["experts"], fused_experts=True)


def quantize_stack(codec, name, weight):
    """Expert by expert, unless the codec has a way of its own."""
    if hasattr(codec, "stack"):
        return codec.stack(name, weight)
    module = name.removesuffix(".weight")
    tensors, restored = zip(*(codec(module, matrix) for matrix in weight), strict=True)

    def renamed(key):
        bare = key.replace(f"{module}.weight", module).replace(f"{module}.", f"{module}_")
        return bare if module == name else key

    stored = {renamed(key): torch.stack([each[key] for each in tensors]) for key in tensors[0]}
    return stored, torch.stack(restored)


def quantize(source, codec, folder, twin=None):
    stored, restored = {}, {}
    for name, tensor in safetensors.torch.load_file(source / "model.safetensors").items():
        result = None
        if tensor.dim() == 2 and name.endswith(".weight"):
            result = codec(name.removesuffix(".weight"), tensor.float())
        elif tensor.dim() == 3 and not re.search("conv1d|vision|visual", name):
            result = quantize_stack(codec, name, tensor.float())
        tensors, weight = result or ({name: tensor}, tensor)
        stored |= tensors
        restored[name] = weight.float().contiguous() if twin else None
    for target, tensors in [(folder, stored), (twin, restored)]:
        if target:
            shutil.copytree(source, target, ignore=shutil.ignore_patterns("*.safetensors"))
            safetensors.torch.save_file(tensors, target / "model.safetensors", {"format": "pt"})
    edit_json(folder / "config.json", quantization_config=codec.config)


class Quantized(Subject):
    """Is held to what transformers computes with the twin."""

    def __init__(self, folder, twin, tokens):
        super().__init__(folder, tokens)
        self.twin = twin

    @functools.cached_property
    def expected(self):
        return self._forward(load_reference(self.twin))


def make_quantized(recipe, codec, scratch, tokens=40):
    source = write_checkpoint(recipe, scratch / "floats")
    quantize(source, codec, scratch / "quantized", scratch / "twin")
    ids = random_tokens(tokens, (ODD_SIZES | recipe.config)["vocab_size"])
    return Quantized(scratch / "quantized", scratch / "twin", ids)
