"""Holds each rank's peak memory against its plan, on the Qwen3-0.6B shape.

The bound is 1.15 times the planned weights and KV cache, plus 150 MB. Weights come from a real
safetensors file, and the run fills the planned cache. Exits with 1 if a rank is over:

    python -m tools.bench.memory --work-dir FOLDER
"""

import argparse
from pathlib import Path

from tools.bench.shape import WIDTHS, bench, write_checkpoint

LAYOUTS = ["1", "2", "3,2", "8"]
PREFILL, DECODE = 1000, 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, required=True, help="keeps a 1.2 GB model")
    model = write_checkpoint(parser.parse_args().work_dir / "checkpoint")
    length = PREFILL + DECODE + 1
    flags = ["--prefill", PREFILL, "--decode", DECODE, "--max-model-len", length]

    print("| Weights | `--tp` | Planned, MB | Peak, MB | Share of the bound |")
    print("|---|---|---|---|---|")
    worst = 0.0
    for width, quantization in WIDTHS.items():
        for layout in LAYOUTS:
            report = bench(model, *quantization, "--tp", layout, "--max-num-seqs", 1, *flags)
            ranks = [
                (r["weight_bytes"] + r["kv_bytes"], r["peak_resident_bytes"])
                for r in report["ranks"]
            ]
            share, planned, peak = max(
                (peak / (1.15 * planned + 150e6), planned, peak) for planned, peak in ranks
            )
            worst = max(worst, share)
            cells = f"{planned / 1e6:.0f} | {peak / 1e6:.0f} | {share:.2f}"
            print(f"| {width} | {layout} | {cells} |", flush=True)
    raise SystemExit(worst > 1)


if __name__ == "__main__":
    main()
