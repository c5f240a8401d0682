"""The first layers and tokens of SmolLM2, with their weights as published."""

import itertools
import json
import shutil
import zlib
from pathlib import Path
from typing import Any

import huggingface_hub
import safetensors.torch

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
# Ids follow the order of the merges, so the first ones make a tokenizer by themselves. All 49,152
# would take 57 MB.
VOCABULARY = 4096
NOTICE = f"""Part of https://huggingface.co/{MODEL},
by Hugging Face, under the Apache License 2.0. Its later layers and tokens have been removed.
"""


def cut_tokenizer(source: Path, folder: Path) -> None:
    tokenizer = json.loads((source / "tokenizer.json").read_text())
    model = tokenizer["model"]
    kept = model["vocab"] = {text: id for text, id in model["vocab"].items() if id < VOCABULARY}
    pairs = [merge.split(" ") for merge in model["merges"]]
    model["merges"] = [
        pair for pair in pairs if all(part in kept for part in [*pair, "".join(pair)])
    ]
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    shutil.copyfile(source / "tokenizer_config.json", folder / "tokenizer_config.json")


def packed_size(tensors: dict[str, Any]) -> int:
    return len(zlib.compress(safetensors.torch.save(tensors)))


def write_trained(folder: Path, room: int, most_layers: int) -> int:
    """Takes as many layers as compress to `room` bytes, and says how many. Two stages need two."""
    patterns = ["*.json", "model.safetensors"]
    source = Path(
        huggingface_hub.snapshot_download(MODEL, allow_patterns=patterns, ignore_patterns="*/*")
    )
    folder.mkdir()
    cut_tokenizer(source, folder)
    (folder / "NOTICE").write_text(NOTICE)
    room -= sum(len(zlib.compress(file.read_bytes())) for file in folder.iterdir())

    tensors = safetensors.torch.load_file(source / "model.safetensors")
    embedding, norm = "model.embed_tokens.weight", "model.norm.weight"
    kept = {embedding: tensors[embedding][:VOCABULARY].clone(), norm: tensors[norm]}
    room -= packed_size(kept)
    for layers in itertools.count():
        layer = {name: tensor for name, tensor in tensors.items() if f".layers.{layers}." in name}
        room -= packed_size(layer)
        if not layer or layers == most_layers or (room < 0 and layers >= 2):
            break
        kept |= layer
    safetensors.torch.save_file(kept, folder / "model.safetensors", {"format": "pt"})
    config = json.loads((source / "config.json").read_text())
    sizes = {"num_hidden_layers": layers, "vocab_size": VOCABULARY}
    (folder / "config.json").write_text(json.dumps(config | sizes))
    return layers
