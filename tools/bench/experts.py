"""Compares the bytes per second of decoding with experts and without.

    python -m tools.bench.experts [ROUNDS]

The mixture is Qwen3-30B-A3B cut to four layers. Its dense twin has MLPs as wide as the chosen
experts together, so both read the same bytes for a token. A small vocabulary keeps the head from
hiding the difference.
"""

import statistics
import sys
import tempfile
from pathlib import Path

from tests.support.published import write_published
from tools.bench.shape import ANYSHARD, WIDTHS, bench, run_for_json

LAYERS = 4
SIZES = {"num_hidden_layers": LAYERS, "vocab_size": 1024}


def main() -> None:
    rounds = int(sys.argv[1]) if len(sys.argv) > 1 else 5
    with tempfile.TemporaryDirectory() as folder:
        mixture = write_published("qwen3-30b-a3b", Path(folder, "mixture"), **SIZES)
        # Many more layers, so that like the experts it does not stay in the cache.
        dense = write_published(
            "qwen3-30b-a3b",
            Path(folder, "dense"),
            **SIZES | {"num_hidden_layers": 4 * LAYERS, "first_k_dense_replace": 4 * LAYERS},
        )
        print("weights  experts GB/s  dense GB/s  ratio")
        for width, flags in WIDTHS.items():
            plan = run_for_json(ANYSHARD, "plan", dense, "--json", *flags)
            read = {dense: plan["ranks"][0]["weight_bytes"]}
            read[mixture] = read[dense] / 4
            rates: dict[Path, list[float]] = {mixture: [], dense: []}
            for _ in range(rounds):
                for model, found in rates.items():
                    run = ["--load-format", "dummy", "--prefill", 8, "--decode", 64, *flags]
                    found.append(bench(model, *run)["decode_tokens_per_s"] * read[model] / 1e9)
            sparse, plain = (statistics.median(found) for found in rates.values())
            print(f"{width:7}  {sparse:12.1f}  {plain:10.1f}  {sparse / plain:5.2f}")


if __name__ == "__main__":
    main()
