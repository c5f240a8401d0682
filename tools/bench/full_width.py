"""Runs each published model at its full width and few layers, on 3 ranks against one.

    python -m tools.bench.full_width [NAME...]

Needs 10 GiB of free memory.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.published import INDEXED, LINEAR, PUBLISHED, RECENT, Config, write_published
from tools.bench.shape import ANYSHARD

ONE_LAYER: Config = {"num_hidden_layers": 1}
HYBRID: Config = {"num_hidden_layers": 2, "full_attention_interval": 2}
# Each keeps a layer of every kind.
CUTS: dict[str, Config] = {
    "ling-flash-2.0": {"num_hidden_layers": 2},
    "qwen3.5-27b": HYBRID,
    "qwen3.5-35b-a3b": HYBRID,
    "deepseek-v3.2": {
        "num_hidden_layers": 2,
        "first_k_dense_replace": 1,
        "num_experts": 16,
        "index_topk": 8,
    },
    "glm-5.3-flash": {
        "num_hidden_layers": 2,
        "layer_types": [LINEAR, INDEXED],
        "first_k_dense_replace": 1,
        "n_routed_experts": 16,
        "index_topk": 8,
    },
    "deepseek-v4-flash": {
        "num_hidden_layers": 2,
        "compress_ratios": [4, 128],
        "num_hash_layers": 1,
        "n_routed_experts": 8,
        "index_topk": 8,
    },
    "deepseek-v4.1-flash": {
        "num_hidden_layers": 3,
        "compress_ratios": [2, 1, 1],
        "kv_source_layer_ids": [0, 1],
        "index_source_layer_ids": [0, 1, 2],
        "candidate_source_layer_id": 1,
        "candidate_topk_blocks": 2,
        "engram_layer_ids": [1],
        "engram_vocab_size": 10_000,
        "n_routed_experts": 8,
        "index_topk": 8,
    },
    "qwen3.8-flash-next": HYBRID
    | {"num_experts": 16, "ngram_vocab_size_base": 10_000, "indexer_budget": 8},
    "nemotron-3-super": {"hybrid_override_pattern": "M*E", "n_routed_experts": 32},
    "minimax-m3": {
        "num_hidden_layers": 2,
        "moe_layer_freq": [0, 1],
        "sparse_attention_config": {
            "sparse_attention_freq": [0, 1],
            "sparse_block_size": 4,
            "sparse_topk_blocks": 2,
        },
        "num_local_experts": 8,
    },
    "kimi-k3": {
        "num_hidden_layers": 2,
        "layer_types": [LINEAR, "full_attention"],
        "attn_res_block_size": 1,
        "num_experts": 16,
        "vocab_size": 16384,
    },
}


def main() -> None:
    for name in sys.argv[1:] or PUBLISHED | RECENT:
        with tempfile.TemporaryDirectory() as folder:
            write_published(name, Path(folder), **CUTS.get(name, ONE_LAYER))
            # V4's longest pool has 128 tokens.
            tokens, step = (135, 37) if name == "deepseek-v4-flash" else (20, 7)
            flags = f"--load-format dummy --tp 3 --tokens {tokens} --max-num-batched-tokens {step}"
            print(name, end=": ", flush=True)
            subprocess.run([ANYSHARD, "verify", folder, *flags.split()], check=True)


if __name__ == "__main__":
    main()
