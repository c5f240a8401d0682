"""--kv-cache-dtype fp8, against transformers with keys and values that torch has rounded."""

import contextlib
import functools
import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers

from tests.coordinator.weights.running import Running, fails
from tests.e2e import families
from tests.e2e.checkpoints import Recipe
from tests.e2e.families import DENSE, FAMILIES, rewrite_tensors
from tests.e2e.logits import GpuSubject, Subject, rms
from tests.support.processes import Process, eventually, run

RECIPES = {
    "qwen3": DENSE["qwen3"],
    "mistral": DENSE["mistral"],
    "qwen3_5": FAMILIES["qwen3_5"],
    # Without experts, one of whose choices could flip and outweigh all rounding.
    "deepseek_v32": Recipe(
        "deepseek_v32", FAMILIES["deepseek_v32"].config | {"first_k_dense_replace": 3}
    ),
}
FP8 = ["--kv-cache-dtype", "fp8"]
SECOND = "model.layers.1.self_attn."


def scales_of(layer):
    """No powers of two, which would round as 1 does. The largest values saturate."""
    return 0.023 + 0.007 * layer, 0.0037 + 0.0005 * layer


def with_tensors(subject, folder, tensors):
    shutil.copytree(subject.folder, folder)
    rewrite_tensors(folder, lambda stored: stored | tensors)
    return Subject(folder, subject.tokens)


def with_scales(subject, folder, names=("k_scale", "v_scale"), shape=(), scales=scales_of):
    config = json.loads((subject.folder / "config.json").read_text())
    kinds = config.get("layer_types") or [None] * config["num_hidden_layers"]
    tensors = {
        f"model.layers.{layer}.self_attn.{name}": torch.full(shape, scale)
        for layer, kind in enumerate(kinds)
        if kind != "linear_attention"
        for name, scale in zip(names, scales(layer), strict=False)
    }
    return with_tensors(subject, folder, tensors)


@pytest.fixture(scope="module")
def plain(subject_of):
    return functools.cache(lambda name: subject_of(RECIPES[name], 275))


@pytest.fixture(scope="module")
def scaled(plain, tmp_path_factory):
    return functools.cache(
        lambda name: with_scales(plain(name), tmp_path_factory.mktemp(name) / "scaled")
    )


def through_e4m3(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def reference(subject, scales, latent):
    update, index = transformers.Cache.update, transformers.Cache.update_compressed_states

    def round_both(cache, keys, values, layer, *args, **kwargs):
        of_keys, of_values = scales(layer)
        # A latent cache gets the latent and the rope key, which are both part of the key.
        values = through_e4m3(values, of_keys if latent else of_values)
        return update(cache, through_e4m3(keys, of_keys), values, layer, *args, **kwargs)

    def round_index(cache, keys, *args, **kwargs):
        return index(cache, through_e4m3(keys, 1), *args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.Cache, "update", round_both)
        patch.setattr(transformers.Cache, "update_compressed_states", round_index)
        return Subject(subject.folder, subject.tokens).expected


def check_rounds_as_torch_does(actual, subject, scales, latent):
    """A key that differs in its last bit may round the other way, and then moves later ones too.

    So the error is held against that of the rounding itself, which other scales would exceed.
    """
    expected = reference(subject, scales, latent)[: len(actual)]
    assert rms(actual - expected) < 0.1 * rms(expected - subject.expected[: len(actual)])


@pytest.mark.parametrize("name", RECIPES)
def test_agrees_with_transformers(plain, scaled, name):
    for subject, scales in [(plain(name), lambda _: (1, 1)), (scaled(name), scales_of)]:
        actual = subject.logits("fp8-cache-float32", "--tp 1", count=60)
        check_rounds_as_torch_does(actual, plain(name), scales, name == "deepseek_v32")


@pytest.mark.parametrize("name", RECIPES)
def test_same_bits_on_every_layout(scaled, name):
    subject = scaled(name)
    subject.check_same_bits("fp8-cache", "--tp 3,2 --max-num-batched-tokens 17")
    subject.check_same_bits("fp8-cache", "--tp 8 --threads 1 --max-num-batched-tokens 100")
    subject.check_same_bits("fp8-cache", "--threads 2 --max-num-batched-tokens 1")
    subject.check_same_bits("fp8-cache", "--tp 2 --cpu-kernels portable", count=60)


@pytest.mark.parametrize("name", ["qwen3", "deepseek_v32"])
def test_on_emulated_gpus(plain, scaled, name):
    subject = GpuSubject(scaled(name).folder, scaled(name).tokens[:45])
    actual = subject.on_one_rank("fp8-cache-float32")
    check_rounds_as_torch_does(actual, plain(name), scales_of, name == "deepseek_v32")
    subject.check_same_bits("fp8-cache-float32", "--tp 3 --max-num-batched-tokens 13")


@pytest.mark.parametrize(
    ("names", "shape"),
    [
        (("k_scale", "v_scale"), (1,)),  # compressed-tensors
        (("k_proj.k_scale", "v_proj.v_scale"), ()),  # ModelOpt
        (("qkv_proj.k_scale", "qkv_proj.v_scale"), ()),
        (("attn.k_scale", "attn.v_scale"), ()),
        (("k_proj.output_scale", "v_proj.output_scale"), (1,)),
    ],
)
def test_names_of_scales(plain, scaled, names, shape, tmp_path):
    subject = with_scales(plain("qwen3"), tmp_path / "model", names, shape)
    expected = scaled("qwen3").on_one_rank("fp8-cache")[:20]
    assert np.array_equal(subject.logits("fp8-cache", "--tp 1", count=20), expected)


def test_one_scale_serves_keys_and_values(plain, tmp_path):
    def logits(*names):
        subject = with_scales(plain("qwen3"), tmp_path / names[0], names, (), lambda _: (0.3, 0.3))
        return subject.logits("fp8-cache", "--tp 1", count=20)

    assert np.array_equal(logits("kv_scale"), logits("k_scale", "v_scale"))


def test_zero_offsets_and_layers_that_are_not_run_are_passed_over(plain, tmp_path):
    subject = plain("deepseek_v32")
    folder = families.with_prediction_layer(subject.folder, tmp_path)
    tensors = {
        SECOND + "k_zero_point": torch.zeros(1, dtype=torch.float8_e4m3fn),
        SECOND + "v_scale": torch.ones(1, dtype=torch.bfloat16),
        "model.layers.3.self_attn.k_scale": torch.zeros(1),
    }
    rewrite_tensors(folder, lambda stored: stored | tensors)
    actual = Subject(folder, subject.tokens).logits("fp8-cache", "--tp 1", count=20)
    assert np.array_equal(actual, subject.logits("fp8-cache", "--tp 1", count=20))


@pytest.mark.parametrize(
    ("name", "tensor", "why"),
    [
        (SECOND + "k_scale", torch.ones(2, 1, 1), "for each head"),
        (SECOND + "v_scale", torch.zeros(1), "is 0,"),
        (SECOND + "v_scale", torch.tensor(-1.0), "is -1,"),
        (SECOND + "k_scale", torch.tensor(math.inf), "is inf,"),
        (SECOND + "k_scale", torch.tensor(math.nan), "nan,"),
        (SECOND + "k_scale", torch.ones(1, dtype=torch.int8), "I8"),
        (SECOND + "k_zero_point", torch.ones(1, dtype=torch.int8), "not zero"),
        (SECOND + "kv_scale", torch.tensor(0.5), "contradicts"),
        ("model.layers.1.mlp.k_scale", torch.ones(1), "no layer's keys"),
    ],
)
def test_what_cannot_be_honoured_is_refused_only_with_fp8(scaled, name, tensor, why, tmp_path):
    folder = with_tensors(scaled("qwen3"), tmp_path / "model", {name: tensor}).folder
    message = run("serve", folder, *FP8, status=1).stderr
    assert name in message
    assert why in message
    run("plan", folder)


def test_the_cache_takes_half_the_bytes(plain):
    def bytes_per_token(*flags):
        plan = json.loads(run("plan", plain("deepseek_v32").folder, "--json", *flags).stdout)
        return plan["ranks"][0]["kv_bytes_per_token"]

    values = 3 * (38 + 10 + 22)
    assert bytes_per_token("--kv-cache-dtype", "auto") == 2 * values
    assert bytes_per_token("--kv-cache-dtype=fp8_e4m3") == values
    assert bytes_per_token(*FP8, "--dtype", "float32") == values
    assert "KV cache is FP8" in run("plan", plain("qwen3").folder, *FP8).stdout


def test_dummy_weights_have_no_scales(plain, scaled):
    flags = "--load-format dummy"
    logits = [s.logits("fp8-cache", flags, count=9) for s in (plain("qwen3"), scaled("qwen3"))]
    assert np.isfinite(logits[0]).all()
    assert np.array_equal(*logits)


def test_scales_follow_streaming_recovery_and_updates(plain, tmp_path):
    (tmp_path / "empty").mkdir()
    first = with_scales(plain("qwen3"), tmp_path / "first").folder
    shutil.copytree(plain("qwen3").folder, tmp_path / "unscaled")
    with_tensors(plain("qwen3"), tmp_path / "bad", {SECOND + "k_scale": torch.zeros(1)})
    with Running(first, *FP8) as alone:
        _, expected = alone.answer()
        assert alone.web.get("/v1/cluster").json()["kv_cache_dtype"] == "fp8"
        assert "FP8 KV cache" in run("status", "--coordinator", alone.server.grpc_address).stdout

    with contextlib.ExitStack() as stack:
        flags = [*FP8, "--pp", 2, "--no-enable-prefix-caching"]
        running = stack.enter_context(Running(first, *flags, root=tmp_path, command="coordinator"))
        worker = ["worker", "--coordinator", running.server.grpc_address]
        workers = [
            stack.enter_context(Process(*worker, "--model-path", tmp_path / "empty"))
            for _ in range(2)
        ]
        running.server.ready()
        assert running.answer()[1] == expected
        # The other keeps the blocks that it has.
        workers[0].popen.kill()
        eventually(lambda: len(running.rpc.status()["workers"]) == 1)
        assert running.answer()[1] == expected

        with fails("INVALID_ARGUMENT", "k_scale is 0"):
            running.update("bad")
        running.update("unscaled")
        assert running.answer()[1] != expected
        running.update("first")
        assert running.answer()[1] == expected
