"""The models and token counts that are timed, and what they ask of a machine."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from tests.support.published import PUBLISHED, Config, decoder
from tools.bench.shape import QWEN3_0_6B

BITS = {"int4": 4.5, "int8": 8.5, "BF16": 16}
PEAKS = {"int4": "int4_ops_per_s", "int8": "int8_ops_per_s", "BF16": "f32_ops_per_s"}

COMMON: Config = {
    "head_dim": 128,
    "max_position_embeddings": 8192,
    "rope_theta": 5e5,
    "rms_norm_eps": 1e-5,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
LLAMA_8B = decoder("llama", (32, 4096, 32, 8, 14336, 128256), **COMMON)


def cut(config: Config, layers: int) -> Config:
    """Fewer layers, and a vocabulary that leaves the head its share of the work."""
    vocabulary = config["vocab_size"] * layers // config["num_hidden_layers"]
    return config | {"num_hidden_layers": layers, "vocab_size": vocabulary // 128 * 128}


SHAPES: dict[str, Config] = {
    "qwen3-0.6b": QWEN3_0_6B,
    "llama-8b": LLAMA_8B,
    "qwen3-30b-a3b-4-layers": cut(PUBLISHED["qwen3-30b-a3b"] | COMMON, 4),
    # For trials of the peers' settings.
    "qwen3-0.6b-7-layers": cut(QWEN3_0_6B, 7),
    "llama-8b-2-layers": cut(LLAMA_8B, 2),
    # For asking a program about itself.
    "tiny": decoder("llama", (1, 256, 2, 2, 256, 256), **COMMON),
}


@dataclass(frozen=True)
class Work:
    """Each stream prefills `prompt` tokens into an empty context, and then decodes."""

    shape: str
    width: str
    prompt: int
    decode: int
    streams: int = 1

    @property
    def config(self) -> Config:
        return SHAPES[self.shape]

    @property
    def has_experts(self) -> bool:
        return "num_experts" in self.config

    def shortened(self) -> Self:
        return replace(self, prompt=min(self.prompt, 4), decode=min(self.decode, 2))


def layer_weights(config: Config) -> int:
    """Those that one token is multiplied with, in all layers."""
    heads = config["num_attention_heads"] + config["num_key_value_heads"]
    rows = 2 * heads * config["head_dim"]
    if "num_experts" in config:
        rows += 3 * config["num_experts_per_tok"] * config["moe_intermediate_size"]
        rows += config["num_experts"]
    else:
        rows += 3 * config["intermediate_size"]
    return int(rows * config["hidden_size"] * config["num_hidden_layers"])


def limit(work: Work, figure: str, machine: Mapping[str, Any]) -> tuple[float, str]:
    """The most tokens a second that the machine's limits allow, and the one that binds."""
    config = work.config
    layers, head = layer_weights(config), config["vocab_size"] * config["hidden_size"]
    per_head = config["num_hidden_layers"] * config["head_dim"]
    if figure == "prefill":
        # Only the last token needs logits.
        tokens, depth, products = work.prompt, work.prompt / 2, layers * work.prompt + head
        cache_bytes = 0.0
    else:
        tokens, depth = work.streams, work.prompt + work.decode / 2
        products = (layers + head) * tokens
        cache_bytes = tokens * depth * 2 * 2 * config["num_key_value_heads"] * per_head
    attention = tokens * depth * 2 * config["num_attention_heads"] * per_head
    seconds = {
        "bandwidth": ((layers + head) * BITS[work.width] / 8 + cache_bytes)
        / machine["read_bytes_per_s"],
        "arithmetic": 2 * products / machine[PEAKS[work.width]]
        + 2 * attention / machine["f32_ops_per_s"],
    }
    binding = max(seconds, key=seconds.__getitem__)
    return tokens / seconds[binding], binding
