"""baselines DEVICE CONFIG PREFILL BATCH:CONTEXT...

What PyTorch reaches in BF16 with the shape of a Llama or a Qwen3 mixture. The last line of the
output is JSON: the bandwidth of a copy, a prefill of nothing but matmuls, and each decode.
"""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

import torch
from torch.nn import functional

Tensor: TypeAlias = torch.Tensor
Config: TypeAlias = dict[str, Any]

ROUNDS = 9


def seconds_for(work: Callable[[], object], device: str) -> float:
    """The median, as a CUDA graph where there is a GPU."""

    def wait() -> None:
        if device == "cuda":
            torch.cuda.synchronize()

    for _ in range(3):
        work()
    if device == "cuda":
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        work = graph.replay
    times = []
    for _ in range(ROUNDS):
        wait()
        start = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def random_matrix(*shape: int) -> Tensor:
    return torch.empty(shape).normal_(std=shape[-1] ** -0.5)


class Decoder:
    """One token for each sequence, with fused projections and a dense KV cache."""

    def __init__(self, config: Config) -> None:
        self.config = config
        hidden, self.dim = config["hidden_size"], config["head_dim"]
        self.heads, self.kv_heads = config["num_attention_heads"], config["num_key_value_heads"]
        self.experts = config.get("num_experts", 0)
        width = config["moe_intermediate_size" if self.experts else "intermediate_size"]
        each = [self.experts] if self.experts else []
        shapes = {
            "qkv": [(self.heads + 2 * self.kv_heads) * self.dim, hidden],
            "output": [hidden, self.heads * self.dim],
            "gate_up": [*each, 2 * width, hidden],
            "down": [*each, hidden, width],
        } | ({"router": [self.experts, hidden]} if self.experts else {})
        self.layers = [
            {name: random_matrix(*shape) for name, shape in shapes.items()}
            for _ in range(config["num_hidden_layers"])
        ]
        self.embedding = random_matrix(config["vocab_size"], hidden)
        self.head = random_matrix(config["vocab_size"], hidden)
        self.ones = {size: torch.ones(size) for size in (hidden, self.dim)}
        self.frequencies = 1e4 ** -(torch.arange(0, self.dim, 2).float() / self.dim)

    def make_cache(self, batch: int, context: int) -> Tensor:
        return torch.randn(len(self.layers), 2, batch, self.kv_heads, context, self.dim)

    def step(self, tokens: Tensor, cache: Tensor) -> Tensor:
        """The logits of tokens that take the last position of `cache`."""
        angles = (self.frequencies * (cache.shape[-2] - 1)).repeat(2)
        x = self.embedding[tokens]
        turn = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        for layer, (keys, values) in zip(self.layers, cache, strict=True):
            x = x + self._attention(layer, self._norm(x), keys, values, turn)
            x = x + (self._mixture if self.experts else self._mlp)(layer, self._norm(x))
        return self._norm(x) @ self.head.T

    def _norm(self, x: Tensor) -> Tensor:
        return functional.rms_norm(x, x.shape[-1:], self.ones[x.shape[-1]], 1e-6)

    def _attention(
        self, layer: Config, x: Tensor, keys: Tensor, values: Tensor, turn: tuple[Tensor, Tensor]
    ) -> Tensor:
        qkv = (x @ layer["qkv"].T).view(len(x), -1, self.dim)
        turned, values[:, :, -1] = qkv.split([self.heads + self.kv_heads, self.kv_heads], 1)
        if self.experts:
            turned = self._norm(turned)
        first, second = turned.chunk(2, -1)
        turned = turned * turn[0] + torch.cat([-second, first], -1) * turn[1]
        queries, keys[:, :, -1] = turned.split([self.heads, self.kv_heads], 1)
        # The heads that share a KV head pass for its sequence of queries.
        queries = queries.reshape(len(x), self.kv_heads, -1, self.dim)
        mixed = functional.scaled_dot_product_attention(queries, keys, values)
        return mixed.reshape(len(x), -1) @ layer["output"].T

    def _mlp(self, layer: Config, x: Tensor) -> Tensor:
        gate, up = (x @ layer["gate_up"].T).chunk(2, -1)
        return (functional.silu(gate) * up) @ layer["down"].T

    def _mixture(self, layer: Config, x: Tensor) -> Tensor:
        chosen = self.config["num_experts_per_tok"]
        scores, choices = (x @ layer["router"].T).topk(chosen)
        experts, order = choices.flatten().sort()
        ends = torch.searchsorted(experts, torch.arange(self.experts), right=True).int()
        gate_up = torch._grouped_mm(x[order // chosen], layer["gate_up"].mT, offs=ends)
        gate, up = gate_up.chunk(2, -1)
        products = torch._grouped_mm(functional.silu(gate) * up, layer["down"].mT, offs=ends)
        products = products[order.argsort()].view(len(x), chosen, -1)
        return (scores.softmax(-1)[..., None] * products).sum(1)


def copy_bandwidth(device: str) -> float:
    """Bytes read and written in a second."""
    source = torch.randn(1 << (30 if device == "cuda" else 20))
    target = torch.empty_like(source)
    # A kernel, since a graph may leave a plain copy to the slower copy engines.
    return float(2 * source.nbytes / seconds_for(lambda: torch.neg(source, out=target), device))


def matmuls_alone(decoder: Decoder, tokens: int, device: str) -> float:
    """Tokens a second. A token's experts count as one dense MLP of their joint width."""
    layer = decoder.layers[0]
    chosen = decoder.config.get("num_experts_per_tok", 1)
    hidden, width = layer["down"].shape[-2:]
    matrices = [layer["qkv"], layer["output"]]
    matrices += [random_matrix(2 * chosen * width, hidden), random_matrix(hidden, chosen * width)]
    pairs = [(torch.randn(tokens, matrix.shape[1]), matrix) for matrix in matrices]
    seconds = seconds_for(lambda: [x @ matrix.T for x, matrix in pairs], device)
    return tokens / (seconds * len(decoder.layers))


def decode(decoder: Decoder, batch: int, context: int, device: str) -> float:
    """Tokens a second, without the host's part of a step."""
    cache = decoder.make_cache(batch, context)
    tokens = torch.randint(len(decoder.embedding), (batch,))
    return batch / seconds_for(lambda: decoder.step(tokens, cache).argmax(-1), device)


@torch.inference_mode()  # type: ignore[untyped-decorator]
def main(device: str, config: str, prefill: str, *loads: str) -> None:
    torch.set_default_device(device)
    torch.set_default_dtype(torch.bfloat16)
    figures: Config = {"copy": copy_bandwidth(device), "decode": {}}
    decoder = Decoder(json.loads(Path(config).read_text()))
    figures["matmuls"] = matmuls_alone(decoder, int(prefill), device)
    for load in loads:
        batch, context = map(int, load.split(":"))
        # A GPU with less memory, or without grouped products, still gives the other figures.
        try:
            figures["decode"][batch] = decode(decoder, batch, context, device)
        except RuntimeError as error:
            print(f"PyTorch cannot decode a batch of {batch}: {error}")
    print(json.dumps(figures))


if __name__ == "__main__":
    main(*sys.argv[1:])
