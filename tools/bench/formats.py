"""Quantized checkpoints of the Qwen3-0.6B shape: speed, load time and memory.

Speed is in weight bytes a second, against that of `--quantization int4`. The checkpoints keep
their head in BF16, so decoding is measured a second time with hardly any vocabulary, and prefill
only so. Resident bytes are the rank's peak, less that of a rank with hardly any weights. Exits with
1 if a format decodes under its target on the whole model, if a 4-bit float prefills under it, or if
one takes over 1.1 times its file:

    python -m tools.bench.formats --work-dir FOLDER [FLAGS OF anyshard bench]
"""

import argparse
import functools
import json
import shutil
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Any

from tests.common.quant.float_quantizers import ModelOpt
from tests.common.quant.quantized import quantize
from tests.common.quant.quantizers import (
    Awq,
    CompressedTensors,
    Fp8,
    Gptq,
    ParoQuant,
    mxfp4,
    packed,
)
from tools.bench.shape import bench, write_checkpoint

# With the share of int4's speed that each should reach.
FORMATS: dict[str, tuple[Any, float]] = {
    "compressed-tensors W4A16": (CompressedTensors(packed(4, group_size=128)), 0.9),
    "AWQ": (Awq(128), 0.9),
    "GPTQ": (Gptq(4, 128), 0.9),
    "GPTQ, act-order": (Gptq(4, 128, desc_act=True), 0.8),
    "ParoQuant": (ParoQuant(), 0.8),
    "block FP8": (Fp8([128, 128]), 0),
    "NVFP4": (ModelOpt("NVFP4"), 0.9),
    "MXFP4": (CompressedTensors(mxfp4()), 0.9),
}
FEW_WORDS = {"vocab_size": 256}
PREFILL = 128


def changed_config(model: Path, folder: Path, changes: dict[str, Any]) -> Path:
    folder.mkdir(exist_ok=True)
    config = json.loads((model / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def quantized(source: Path, codec: Any, folder: Path) -> Path:
    if not folder.exists():
        partial = folder.with_name("partial")
        shutil.rmtree(partial, ignore_errors=True)
        quantize(source, codec, partial)
        partial.rename(folder)
    return folder


def bytes_per_s(report: Any, phase: str) -> float:
    return float(report[f"{phase}_tokens_per_s"] * sum(r["weight_bytes"] for r in report["ranks"]))


def peak(report: Any) -> int:
    return sum(rank["peak_resident_bytes"] for rank in report["ranks"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--work-dir", type=Path, required=True, help="keeps 7 GB of models")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--decode", type=int, default=64)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    arguments, flags = parser.parse_known_args()
    work = arguments.work_dir
    source = write_checkpoint(work / "checkpoint")

    def whole(model: Path, *more: str, prefill: int = 0) -> Any:
        sizes = ["--prefill", prefill, "--decode", 0 if prefill else arguments.decode]
        sizes += ["--max-model-len", 256, "--max-num-seqs", 1]
        return bench(model, *sizes, "--max-num-batched-tokens", prefill or 16, *flags, *more)

    def without_head(model: Path, *more: str, prefill: int = 0, **changes: int) -> Any:
        folder = changed_config(model, work / "config", FEW_WORDS | changes)
        return whole(folder, "--load-format", "dummy", *more, prefill=prefill)

    def against_int4(
        run: Callable[..., Any], model: Path, phase: str = "decode"
    ) -> tuple[float, list[Any]]:
        """The median share of int4's speed, and the reports. Turns cancel a host's drift."""
        pairs = [(run(model), run(source, "-q", "int4")) for _ in range(arguments.rounds)]
        share = median(bytes_per_s(own, phase) / bytes_per_s(int4, phase) for own, int4 in pairs)
        return share, [own for own, _ in pairs]

    bare = peak(without_head(source, "-q", "int4", hidden_size=32, intermediate_size=32))
    print("| Format | Tokens/s | Per byte | Layers alone | Prefill | Load, s | Resident / stored |")
    print("|---|---|---|---|---|---|---|")
    failed = False
    for name in arguments.formats:
        codec, target = FORMATS[name]
        model = quantized(source, codec, work / name.replace(" ", "-").replace(",", ""))
        speed, reports = against_int4(whole, model)
        layers, _ = against_int4(without_head, model)
        prefill, _ = against_int4(
            functools.partial(without_head, prefill=PREFILL), model, "prefill"
        )
        rate, load = (median(r[key] for r in reports) for key in ["decode_tokens_per_s", "load_s"])
        memory = (max(map(peak, reports)) - bare) / (model / "model.safetensors").stat().st_size
        failed |= speed < target or (name.endswith("FP4") and prefill < target) or memory > 1.1
        cells = (
            f"{rate:.1f} | {speed:.2f} | {layers:.2f} | {prefill:.2f} | {load:.1f} | {memory:.2f}"
        )
        print(f"| {name} | {cells} |", flush=True)
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
