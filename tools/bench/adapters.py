"""Measures what eight rank-16 adapters in one decode batch cost on the Qwen3-0.6B shape.

Each adapts all seven projections of every layer. Run it on an idle machine:

    python -m tools.bench.adapters --work-dir FOLDER
"""

import argparse
import asyncio
import json
import random
from pathlib import Path

import numpy as np
import safetensors.numpy

from tools.bench.serving import decode_rate, print_medians, serving
from tools.bench.shape import QWEN3_0_6B, WIDTHS, write_config

RANK = 16
NAMES = [f"adapter{i}" for i in range(8)]


def write_adapter(folder: Path, seed: int) -> Path:
    hidden, width = QWEN3_0_6B["hidden_size"], QWEN3_0_6B["intermediate_size"]
    queries = QWEN3_0_6B["num_attention_heads"] * QWEN3_0_6B["head_dim"]
    keys = QWEN3_0_6B["num_key_value_heads"] * QWEN3_0_6B["head_dim"]
    shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (width, hidden),
        "mlp.up_proj": (width, hidden),
        "mlp.down_proj": (hidden, width),
    }
    generator = np.random.default_rng(seed)
    tensors = {
        f"base_model.model.model.layers.{layer}.{module}.lora_{factor}.weight": (
            0.02 * generator.standard_normal(shape, np.float32)
        )
        for layer in range(QWEN3_0_6B["num_hidden_layers"])
        for module, (rows, columns) in shapes.items()
        for factor, shape in [("A", (RANK, columns)), ("B", (rows, RANK))]
    }
    folder.mkdir(exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "adapter_model.safetensors")
    config = {"peft_type": "LORA", "r": RANK, "lora_alpha": RANK}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    return folder


def measure(port: int, width: str) -> dict[str, float]:
    plain = asyncio.run(decode_rate(port, len(NAMES)))
    adapted = asyncio.run(decode_rate(port, len(NAMES), NAMES))
    return {
        f"{width}, no adapter, tokens/s": plain,
        f"{width}, eight adapters, tokens/s": adapted,
        f"{width}, throughput lost, %": 100 * (1 - adapted / plain),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, required=True)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--widths", nargs="+", choices=WIDTHS, default=list(WIDTHS))
    args = parser.parse_args()
    random.seed(0)
    model = write_config(args.work_dir)
    flags = ["--load-format", "dummy", "--max-loras", str(len(NAMES)), "--lora-modules"]
    flags += [f"{name}={write_adapter(model / name, i)}" for i, name in enumerate(NAMES)]
    rounds: list[dict[str, float]] = [{} for _ in range(args.rounds)]
    for width in args.widths:
        with serving(model, *WIDTHS[width], *flags) as port:
            measure(port, width)  # Has the workers load every adapter.
            for figures in rounds:
                figures |= measure(port, width)
    print_medians(rounds)


if __name__ == "__main__":
    main()
