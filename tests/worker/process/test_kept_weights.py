"""What a worker loads again, and what it does not."""

import contextlib
import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.support.gpus import emulated_gpus
from tests.support.processes import Server, eventually
from tests.support.rpc import Rpc
from tests.worker.process import plans


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_only_what_is_lacking_is_loaded(coordinator, start, device):
    with emulated_gpus(2) if device == "cuda" else contextlib.nullcontext():
        for gpu in range(2):
            start(*(["--gpu", gpu] if device == "cuda" else []))
    first, second = calls = [coordinator.accept(), coordinator.accept()]
    front, back = plans.load(calls, 1, plans.two_stages())
    expected = plans.logits(calls, 1)

    # The second lacks the front, and its head has to give way to the tied embedding.
    first.send(epoch=1, abort={})
    [grown] = plans.load([second], 2, plans.alone())
    assert plans.logits([second], 2) == expected
    final_norm = 4 * plans.CONFIG["hidden_size"]
    assert grown == back + front + final_norm

    # The head outlives the embedding whose matrix it shares.
    assert plans.load(calls, 3, plans.two_stages()) == [front, grown]
    assert plans.logits(calls, 3) == expected

    second.hang_up()
    calls[1] = coordinator.accept()
    assert calls[1].registration.holding.rank == 1
    assert calls[1].registration.gpu == second.registration.gpu
    assert plans.load(calls, 4, plans.two_stages()) == [front, grown]
    assert plans.logits(calls, 4) == expected

    # What the last plan had no use for is gone.
    first.send(epoch=4, abort={})
    assert plans.load(calls[1:], 5, plans.alone()) == [grown + front + final_norm]


def test_other_weights_or_arithmetic_reuse_nothing(coordinator, start):
    start()
    call = coordinator.accept()
    [size] = plans.load([call], 1, plans.alone())
    assert plans.load([call], 2, plans.alone()) == [size]
    float32 = {"exact": True, "float32": True}
    assert plans.load([call], 3, plans.alone(numerics=float32)) == [2 * size]
    other = plans.DUMMY | {"files": [{"name": "model.safetensors", "hash": 1}]}
    assert plans.load([call], 4, plans.alone(model=other, numerics=float32)) == [3 * size]
    int8 = other | {"quantization": "QUANTIZATION_INT8"}
    assert plans.load([call], 5, plans.alone(model=int8, numerics=float32)) > [3 * size]


def write_model(folder, text_from, first_weight=1):
    """Gives the model the tokenizer of another."""
    config = plans.CONFIG | {"vocab_size": 49152}
    (folder / "config.json").write_text(json.dumps(config))
    for name in ["tokenizer.json", "tokenizer_config.json"]:
        shutil.copy(text_from / name, folder)
    hidden, inner = config["hidden_size"], config["intermediate_size"]
    shapes = {"embed_tokens": (config["vocab_size"], hidden), "norm": (hidden,)}
    for layer in ["layers.0", "layers.1"]:
        shapes |= {f"{layer}.self_attn.{name}_proj": (hidden, hidden) for name in "qkvo"}
        shapes |= {f"{layer}.mlp.{name}_proj": (inner, hidden) for name in ["gate", "up"]}
        shapes |= {f"{layer}.mlp.down_proj": (hidden, inner)}
        shapes |= {f"{layer}.{name}_layernorm": (hidden,) for name in ["input", "post_attention"]}
    tensors = {f"model.{name}.weight": np.ones(shape, np.float16) for name, shape in shapes.items()}
    tensors["model.embed_tokens.weight"][0, 0] = first_weight
    save_file(tensors, folder / "model.safetensors")


def test_file_that_differs_in_one_weight_is_loaded(real_model, tmp_path):
    def loaded():
        [worker] = rpc.status()["workers"]
        return int(worker.get("stats", {}).get("weight_bytes_loaded", 0))

    write_model(tmp_path, real_model)
    with (
        Server(tmp_path, "--tp", 1, "--weights-root", tmp_path) as server,
        Rpc(server.ready().grpc_address) as rpc,
    ):
        tensor_bytes = (tmp_path / "model.safetensors").stat().st_size - 4096
        eventually(lambda: loaded() > tensor_bytes, "the first load")
        write_model(tmp_path, real_model, first_weight=2)
        rpc.start("Admin/UpdateWeights", {"path": str(tmp_path)})
        eventually(lambda: loaded() > 2 * tensor_bytes, "the second load")


@pytest.mark.full
def test_spare_frees_its_weights(coordinator, start):
    worker = start()
    call = coordinator.accept()
    plans.load([call], 1, plans.alone())
    call.send(epoch=1, abort={})
    worker.await_log("freeing the weights")
    call.hang_up()
    assert not coordinator.accept().registration.HasField("holding")
