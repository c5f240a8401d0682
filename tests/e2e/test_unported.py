"""The families that transformers lacks, against llama.cpp; and tables of ids and n-grams."""

import dataclasses
import shutil

import pytest
import torch

from tests.common.quant.float_quantizers import DeepSeekV4
from tests.common.quant.quantized import quantize
from tests.common.quant.test_published_formats import V4_LINEARS, Only
from tests.coordinator.weights.running import Running, fails
from tests.e2e import llama_cpp_reference
from tests.e2e.checkpoints import write_checkpoint
from tests.e2e.families import rewrite_tensors
from tests.e2e.logits import Subject
from tests.e2e.published import PUBLISHED
from tests.e2e.unported import UNPORTED
from tests.support.processes import run


def changed(name, **config):
    return dataclasses.replace(UNPORTED[name], config=UNPORTED[name].config | config)


def check_against_llama_cpp(subject):
    subject.expected = llama_cpp_reference.logits_of(subject.folder, subject.tokens)
    subject.check_accuracy("float32")
    subject.check_same_bits("auto", "--tp 3,2 --max-num-batched-tokens 7")


@pytest.mark.full
@pytest.mark.parametrize(
    "changes",
    [{}, {"candidate_topk_blocks": 3, "num_experts_per_tok": 1}],
    ids=["plain", "few-candidates-one-expert"],
)
def test_deepseek_v41_in_its_published_format(subject_of, changes, tmp_path):
    floats = subject_of(changed("deepseek_v41", **changes), 275)
    quantize(floats.folder, Only(V4_LINEARS, DeepSeekV4([32, 32])), tmp_path / "model")
    check_against_llama_cpp(Subject(tmp_path / "model", floats.tokens))


@pytest.mark.full
def test_kimi_k3(subject_of):
    """llama.cpp takes rms_norm_eps where transformers' Kimi Linear has 1e-6, in its delta rule."""
    check_against_llama_cpp(subject_of(changed("kimi_k3", rms_norm_eps=1e-6), 275))


def refusal(folder):
    return run("verify", folder, "--tp", 2, status=1).stderr


def test_tables_need_the_tokenizer_that_they_were_made_for(tmp_path):
    folder = write_checkpoint(changed("deepseek_v41", engram_compressed_vocab_size=235), tmp_path)
    assert "235 classes for the n-gram tables, but those of this tokenizer form 234" in refusal(
        folder
    )
    (folder / "tokenizer.json").unlink()
    assert "n-gram tables need its tokenizer" in refusal(folder)


@pytest.mark.parametrize(
    ("family", "tensor", "change", "message"),
    [
        ("deepseek_v4", "tid2eid", lambda ids: ids + 1, "holds 7, which is not from 0 to 6"),
        ("deepseek_v4", "tid2eid", torch.Tensor.float, "I32 or I64"),
        ("qwen4_exp", "shard_3.weight", lambda rows: rows[1:], "[215, 11], not [216, 11]"),
        ("qwen4_exp", "layer_multipliers", torch.neg, "would make the hash of a token overflow"),
        ("qwen4_exp", "heads_offsets", lambda rows: rows + 1, "does not follow from"),
    ],
)
def test_damaged_tables_are_named(family, tensor, change, message, tmp_path):
    folder = write_checkpoint(PUBLISHED[family], tmp_path)
    rewrite_tensors(
        folder, lambda old: {k: change(v) if k.endswith(tensor) else v for k, v in old.items()}
    )
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("family", "tensor"),
    [
        ("qwen4_exp", "shard_2.weight"),
        ("deepseek_v41", "embed.weight"),
        ("deepseek_v41", "embed.scale"),
    ],
)
def test_an_update_with_nan_in_a_table_is_refused(family, tensor, tmp_path):
    old = write_checkpoint((PUBLISHED | UNPORTED)[family], tmp_path / "old")

    def spoil(tensors):
        name = next(name for name in tensors if name.endswith(tensor))
        tensors[name].view(torch.uint8)[-1] = 0xFF
        return tensors

    rewrite_tensors(shutil.copytree(old, tmp_path / "new"), spoil)
    with Running(old, root=tmp_path) as running, fails("INVALID_ARGUMENT", f"{tensor} in .* NaN"):
        running.update("new")


def test_a_table_in_fp8_has_the_bits_of_its_floats(subject_of, tmp_path):
    """As Qwen publishes it: with one scale for all its shards."""
    subject = subject_of(PUBLISHED["qwen4_exp"], 40)
    scale = torch.tensor([2.0**-9], dtype=torch.bfloat16)

    def logits(name, coded):
        def change(tensors):
            for key in [key for key in tensors if ".shard_" in key]:
                codes = (tensors[key] / scale).to(torch.float8_e4m3fn)
                tensors[key] = codes if coded else codes.bfloat16() * scale
                if coded:
                    tensors[key.partition("shard_")[0] + "weight_scale"] = scale.clone()
            return tensors

        rewrite_tensors(shutil.copytree(subject.folder, tmp_path / name), change)
        return Subject(tmp_path / name, subject.tokens).logits("auto", f"--tp {1 + 2 * coded}")

    assert logits("codes", coded=True).tobytes() == logits("floats", coded=False).tobytes()
