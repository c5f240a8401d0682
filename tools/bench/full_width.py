"""Runs each published model at its full width and few layers, on 3 ranks against one.

    python -m tools.bench.full_width [NAME...]

Needs 10 GiB of free memory.
"""

import subprocess
import sys
import tempfile
from pathlib import Path

from tests.support.published import PUBLISHED, Config, write_published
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
}


def main() -> None:
    for name in sys.argv[1:] or PUBLISHED:
        with tempfile.TemporaryDirectory() as folder:
            write_published(name, Path(folder), **CUTS.get(name, ONE_LAYER))
            flags = "--load-format dummy --tp 3 --tokens 20 --max-num-batched-tokens 7"
            print(name, end=": ", flush=True)
            subprocess.run([ANYSHARD, "verify", folder, *flags.split()], check=True)


if __name__ == "__main__":
    main()
