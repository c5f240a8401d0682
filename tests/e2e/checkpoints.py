"""Small random checkpoints, written and read back by transformers."""

import copy
import json
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
import transformers

# Nothing here is a multiple of a SIMD width, a quantization block or an MLP atom.
ODD_SIZES = {
    "vocab_size": 211,
    "hidden_size": 74,
    "intermediate_size": 421,
    "num_hidden_layers": 3,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 20,
    "max_position_embeddings": 32768,
    "rms_norm_eps": 0.01,  # Large enough to show.
    "tie_word_embeddings": False,
}
NORMS_ADD_ONE = ("qwen3_5", "qwen3_next", "step3p5", "qwen4_exp", "minimax_m3")


@dataclass(frozen=True)
class Recipe:
    model_type: str
    config: dict = field(default_factory=dict)
    dtype: torch.dtype = torch.float32
    many_files: bool = False
    old_spelling: bool = False
    fused_experts: bool = False
    wrapper: dict | None = None  # The config of a multimodal model around this one.
    own_keys: bool = (
        False  # config.json has the keys given here, not those that transformers saves.
    )
    writer: Callable | None = None  # Stands in for write_checkpoint, if transformers cannot.

    def fields(self):
        text = {"model_type": self.model_type} | ODD_SIZES | self.config
        return copy.deepcopy(self.wrapper | {"text_config": text} if self.wrapper else text)


def model_class(config):
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    return transformers.AutoModelForImageTextToText


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def respell_as_transformers_4(path):
    config = json.loads(path.read_text())
    config["torch_dtype"] = config.pop("dtype")
    config.pop("layer_types", None)
    rope = config.pop("rope_parameters")
    config["rope_theta"] = rope.pop("rope_theta")
    kind = rope.pop("rope_type")
    key = "rope_type" if kind == "llama3" else "type"
    config["rope_scaling"] = None if kind == "default" else {key: kind, **rope}
    path.write_text(json.dumps(config))


def random_model(recipe, seed=0):
    config = transformers.AutoConfig.for_model(**recipe.fields())
    model = model_class(config).from_config(config)
    # The usual initialization would hide faults: its norms are 1, its biases 0, and its weights so
    # small that attention is uniform whatever the positions.
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        if name.endswith("A_log"):
            parameter.data = 1.5 * noise - 3  # Some heads remember for long.
        elif parameter.dim() >= 2:
            parameter.data = noise / parameter.shape[-1] ** 0.5
        elif name.endswith("forget_gate.dt_bias"):
            parameter.data = 20 * noise - 30  # Likewise for channels.
        elif recipe.model_type.startswith(NORMS_ADD_ONE) and "linear_attn.norm" not in name:
            parameter.data = 0.3 * noise
        else:
            parameter.data = 0.3 * noise + (0 if name.endswith(".bias") else 1)
    for name, buffer in model.named_buffers():
        if name.endswith("e_score_correction_bias"):
            buffer.data = 0.3 * torch.randn(buffer.shape, generator=generator) - 0.5
        elif name.endswith("layer_scalar"):
            buffer.data = 0.5 + torch.rand(buffer.shape, generator=generator)
        elif name.endswith("tid2eid"):
            ranks = torch.rand(len(buffer), config.n_routed_experts, generator=generator).argsort()
            buffer.data = ranks[:, : buffer.shape[1]].contiguous()
    return model


def write_checkpoint(recipe, folder, seed=0):
    if recipe.writer:
        return recipe.writer(recipe, folder, seed)
    model = random_model(recipe, seed).to(recipe.dtype)
    model.save_pretrained(
        folder,
        max_shard_size="200KB" if recipe.many_files else "1GB",
        save_original_format=not recipe.fused_experts,
    )
    assert (folder / "model.safetensors.index.json").exists() == recipe.many_files
    if recipe.own_keys:
        saved = json.loads((folder / "config.json").read_text())
        kept = {key: saved[key] for key in ("architectures", "dtype")}
        (folder / "config.json").write_text(json.dumps(recipe.fields() | kept))
    if recipe.old_spelling:
        respell_as_transformers_4(folder / "config.json")
    return folder


def random_tokens(count, vocabulary):
    """Includes the first and the last id."""
    tokens = torch.randint(vocabulary, (count,), generator=torch.Generator().manual_seed(1))
    return [vocabulary - 1, 0, *tokens[2:].tolist()]
