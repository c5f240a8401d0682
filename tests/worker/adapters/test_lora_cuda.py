"""Adapters on emulated GPUs."""

import pytest

from tests.support.gpus import SMALL_CACHE, emulated_gpus, replaying
from tests.worker.adapters.adapters import TARGETS, Adapted, worst_error, write_adapter
from tests.worker.adapters.serving import complete, complete_together, load, serving, unload

CUDA = " ".join(map(str, ["--device cuda", *SMALL_CACHE]))
EXACT = f"{CUDA} --numerics exact"


@pytest.fixture(autouse=True)
def _gpus():
    with emulated_gpus():
        yield


@pytest.mark.parametrize("name", ["llama", "deepseek_v32"])
def test_equals_the_merged_model_also_when_replayed(adapted, name):
    subject = Adapted(adapted(name).folder, adapted(name).adapter, count=9, flags=EXACT)
    subject.check_accuracy("float32")
    with replaying(steps=4):
        subject.check_same_bits("float32", "--tp 2 --max-num-batched-tokens 1", count=4)


def test_fast_numerics(adapted):
    subject = Adapted(adapted("qwen3").folder, adapted("qwen3").adapter, count=20, flags=CUDA)
    assert worst_error(subject.logits("float32", "--tp 2"), subject.expected) < 1e-3
    subject.check_accuracy("auto")


def test_graphs_follow_the_adapters(adapted, tmp_path):
    """The emulator also ends a run in which only some ranks replay a collective."""
    base, count = adapted("qwen3").folder, 4
    wide = write_adapter(base, tmp_path / "wide", 1, **TARGETS["qwen3"] | {"r": 70})
    few = write_adapter(base, tmp_path / "few", 2, r=1, target_modules=["o_proj"])
    with serving(base, *EXACT.split(), few=few) as rpc:
        alone = {model: complete(rpc, model, count) for model in ["", "few"]}
    assert alone[""] != alone["few"]

    flags = ["--tp", 2, "--lora-root", tmp_path, "--max-lora-rank", 70]
    with serving(base, *EXACT.split(), *flags, few=few) as rpc:
        assert complete(rpc, "few", count) == alone["few"]
        load(rpc, "wide", wide)
        assert complete(rpc, "few", count) == alone["few"]
        alone["wide"] = complete(rpc, "wide", count)
        assert len(set(map(tuple, alone.values()))) == len(alone)
        assert complete_together(rpc, list(alone), count) == list(alone.values())
        unload(rpc, "wide")
        assert complete(rpc, "few", count) == alone["few"]
