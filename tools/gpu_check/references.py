"""references DEVICE TOKENS FOLDER NAME...

Has transformers write the checkpoint of each case, and compute its logits on DEVICE. A NAME that
is a path stands for a trained model. FOLDER/NAME gets case.json and expected.npy, or error.txt.
"""

import json
import re
import shutil
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from tests.e2e.checkpoints import ODD_SIZES, edit_json, model_class, random_tokens, write_checkpoint
from tests.e2e.families import as_bailing, rewrite_tensors
from tools.gpu_check import formats
from tools.gpu_check.cases import CASES, Case
from tools.gpu_check.logits import typical_error

# Where two experts nearly tie, a rounding decides between them, and changes all later tokens. One
# run in BF16 may be lucky there, so the yardstick is the worst of several.
ROUGH_RUNS = 8

# Trained weights have their outliers on ordinary text.
TEXT = """A river begins as rain on high ground. The water runs together in small streams, which \
join to make larger ones, and on its way to the sea it carries sand and stones that wear the \
valley deeper. In 1869 a party of ten men took four boats down the Colorado River; the trip \
lasted about 100 days.

def mean(values):
    return sum(values) / len(values)

Question: Why does a river flow more slowly near its mouth?
Answer: Because the land there is almost flat, and the channel is wide.
"""


def load(folder: Path, dtype: Any, device: str) -> Any:
    model = model_class(transformers.AutoConfig.from_pretrained(folder)).from_pretrained(
        folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager"
    )
    return model.to(device)


def logits_of(folder: Path, dtype: Any, tokens: list[int], device: str, runs: int = 1) -> Any:
    """After the first run, the last bits of the embeddings vary."""

    def disturb(_module: Any, _ids: Any, inputs: Any) -> None:
        noise = torch.randn(inputs[1:].shape, generator=formats.seeded("noise")).to(device)
        inputs[1:] = inputs[1:] * (1 + noise * torch.finfo(dtype).eps / 4)

    model = load(folder, dtype, device)
    model.get_input_embeddings().register_forward_hook(disturb)
    with torch.no_grad():
        return model(torch.tensor([tokens] * runs, device=device)).logits.float().cpu().numpy()


def changed_copy(source: Path, folder: Path, change: Callable[[str, Any], dict[str, Any]]) -> Path:
    """`change` gets the name and weights of each linear, and returns the tensors for its place.

    A stack of experts counts as one linear.
    """

    def change_all(tensors: dict[str, Any]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for name, tensor in tensors.items():
            module = name.removesuffix(".weight")
            bare = module == name
            parts = change(module, tensor.float()) if tensor.dim() == (3 if bare else 2) else {}
            start = f"{module}_" if bare else f"{module}."
            named = {name if key == "weight" else start + key: part for key, part in parts.items()}
            result |= named or {name: tensor}
        return {name: tensor.contiguous() for name, tensor in result.items()}

    shutil.copytree(source, folder)
    rewrite_tensors(folder, change_all)
    return folder


def quantize(source: Path, stored_as: formats.Format, folder: Path) -> tuple[Path, Path]:
    """A quantized checkpoint, and one of the floats that it stands for."""

    def pack(module: str, weight: Any) -> formats.Packed:
        stays = re.match(formats.FLOATS, module) or (weight.dim() == 3) != stored_as.of_stacks
        return ({}, weight) if stays else stored_as.pack(module, weight)

    model = changed_copy(source, folder / "quantized", lambda *linear: pack(*linear)[0])
    edit_json(model / "config.json", quantization_config=stored_as.config)
    twin = changed_copy(source, folder / "twin", lambda *linear: {"weight": pack(*linear)[1]})
    return model, twin


def adapt(source: Path, folder: Path) -> tuple[Path, Path]:
    """An adapter on every linear, and a checkpoint that has it merged."""
    import peft

    torch.manual_seed(0)
    config = peft.LoraConfig(r=12, target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(load(source, torch.float32, "cpu"), config)
    model.save_pretrained(folder / "adapter")
    model.merge_and_unload().save_pretrained(folder / "twin")
    return folder / "adapter", folder / "twin"


def describe(model: Path, twin: Path, tokens: list[int], device: str) -> Any:
    """`twin` has the weights of `model` as floats."""
    [expected] = logits_of(twin, torch.float32, tokens, device)
    runs = logits_of(twin, torch.bfloat16, tokens, device, ROUGH_RUNS)
    yardstick = max(typical_error(run, expected) for run in runs)
    return {"model": str(model), "tokens": tokens, "yardstick": yardstick, "flags": []}, expected


def write_case(case: Case, folder: Path, count: int, device: str) -> Any:
    model = twin = write_checkpoint(case.recipe, folder / "floats")
    flags = []
    if case.stored_as:
        model, twin = quantize(twin, case.stored_as, folder)
    if case.as_bailing:
        model = as_bailing(twin, folder / "bailing")
    if case.with_adapter:
        adapter, twin = adapt(twin, folder)
        flags = ["--lora", str(adapter)]
    if case.loaded_bits:
        flags = ["--quantization", f"int{case.loaded_bits}"]
    tokens = random_tokens(count, (ODD_SIZES | case.recipe.config)["vocab_size"])
    if case.recipe.writer:  # transformers lacks the family, so the CPU will be the reference.
        shape = count, case.recipe.fields()["text_config"]["vocab_size"]
        return {"model": str(model), "tokens": tokens, "yardstick": None, "flags": []}, np.zeros(
            shape
        )
    description, expected = describe(model, twin, tokens, device)
    return description | {"flags": flags}, expected


def describe_trained(model: Path, count: int, device: str) -> Any:
    tokens = transformers.AutoTokenizer.from_pretrained(model)(TEXT * 8).input_ids[:count]
    return describe(model, model, tokens, device)


def main(device: str, count: str, root: str, *names: str) -> None:
    # Convolutions would otherwise round to TF32. Matmuls do not by default.
    torch.backends.cudnn.enabled = False
    transformers.logging.disable_progress_bar()
    where = torch.cuda.get_device_name() if device == "cuda" else "the CPU"
    print(f"Reference: transformers {transformers.__version__}, torch {torch.__version__}, {where}")
    for name in names:
        folder = Path(root) / (name if name in CASES else f"trained {Path(name).name}")
        folder.mkdir(parents=True)
        try:
            if name in CASES:
                description, expected = write_case(CASES[name], folder, int(count), device)
            else:
                description, expected = describe_trained(Path(name), int(count), device)
        except Exception as error:
            # An older transformers may lack one family, and the others are still worth trying.
            traceback.print_exc()
            (folder / "error.txt").write_text(repr(error))
        else:
            np.save(folder / "expected.npy", expected)
            (folder / "case.json").write_text(json.dumps(description))


if __name__ == "__main__":
    main(*sys.argv[1:])
