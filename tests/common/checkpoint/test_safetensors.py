"""The reader and the writer against the safetensors library."""

import random
import subprocess

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import load_file

from tests.support.processes import BIN_DIR


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16, torch.float64])
@pytest.mark.parametrize("sharded", [False, True])
def test_boxes_equal_torch_slices(tmp_path, dtype, sharded):
    torch.manual_seed(0)
    choose = random.Random(0)
    shapes = {"scalar": (), "vector": (37,), "matrix": (131, 101), 'é "3-d"': (5, 3, 1999)}
    tensors = {name: torch.randn(shape).to(dtype) for name, shape in shapes.items()}
    unused = {"mask": torch.ones(3, dtype=torch.bool), "ids": torch.arange(5)}
    save_torch_state_dict(tensors | unused, tmp_path, max_shard_size=1000 if sharded else 10**9)
    assert (tmp_path / "model.safetensors.index.json").exists() == sharded

    out = tmp_path / "box"
    for name, tensor in tensors.items():
        matrix = tensor.reshape(-1, tensor.shape[-1] if tensor.dim() > 1 else 1).float()
        height, width = matrix.shape
        some_rows = sorted(choose.sample(range(height + 1), 2))
        some_columns = sorted(choose.sample(range(width + 1), 2))
        for rows in [(0, height), some_rows, (height, height)]:
            for columns in [(0, width), some_columns]:
                box = map(str, [*rows, *columns])
                subprocess.run([BIN_DIR / "copy_box", tmp_path, name, *box, out], check=True)
                assert torch.equal(load_file(out)[name], matrix[slice(*rows), slice(*columns)])
