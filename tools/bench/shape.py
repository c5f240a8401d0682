"""The model shape that the benchmarks use, and how they run `anyshard bench`."""

import json
import os
import subprocess
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
ANYSHARD = Path(os.environ.get("ANYSHARD_BIN_DIR", ROOT / "build" / "bin")) / "anyshard"

# The sizes of Qwen/Qwen3-0.6B.
QWEN3_0_6B: dict[str, Any] = {
    "model_type": "qwen3",
    "num_hidden_layers": 28,
    "hidden_size": 1024,
    "intermediate_size": 3072,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 151936,
    "max_position_embeddings": 40960,
    "rope_theta": 1e6,
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "dtype": "bfloat16",
}

# Flags that give each width of weights.
WIDTHS = {"int4": ["-q", "int4"], "int8": ["-q", "int8"], "BF16": []}
# Random weights repeat themselves, so speculation would flatter them.
NO_SPECULATION = ["--speculative-config", "none"]


def write_config(folder: Path) -> Path:
    """Makes `folder` a model for --load-format dummy."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(QWEN3_0_6B))
    return folder


def write_checkpoint(folder: Path) -> Path:
    """Makes `folder` a model with random BF16 weights, unless it is one already."""
    if not (folder / "model.safetensors").exists():
        import transformers

        config = transformers.AutoConfig.from_pretrained(write_config(folder))
        transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    return folder


def real_model() -> Path:
    """The folder of a small real chat model."""
    from huggingface_hub import snapshot_download

    name, patterns = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=patterns, ignore_patterns="*/*"))


def run_for_json(*command: object) -> Any:
    result = subprocess.run([str(part) for part in command], capture_output=True, text=True)
    if result.returncode != 0:
        raise SystemExit(f"{command[0]} failed:\n{result.stderr}")
    return json.loads(result.stdout)


def bench(model: Path, *flags: object) -> Any:
    """The report of `anyshard bench`."""
    return run_for_json(ANYSHARD, "bench", model, "--json", *flags)
