"""Adapters equal the merged model, with the same bits on every layout."""

import json
import re

import pytest
import torch

from tests.e2e.checkpoints import Recipe, write_checkpoint
from tests.e2e.families import as_bailing, as_multimodal, heads
from tests.e2e.logits import load_reference
from tests.worker.adapters.adapters import (
    ATTENTION,
    BASES,
    ENDS,
    MIXTURE,
    MLP,
    TARGETS,
    Adapted,
    rewrite_adapter,
    worst_error,
    write_adapter,
)


@pytest.mark.parametrize("name", TARGETS)
def test_equals_the_merged_model_on_every_layout(adapted, name):
    subject = adapted(name)
    subject.check_against_merged()
    subject.check_same_bits("float32", "--tp 3,2 --max-num-batched-tokens 9")
    subject.check_same_bits("auto", "--tp 8 --max-num-batched-tokens 1", count=12)


def test_whole_experts(adapted):
    adapted("glm4_moe").check_same_bits("float32", "--tp 5 --enable-expert-parallel")


def test_16_bit_factors_are_as_good_as_a_16_bit_model(adapted):
    adapted("qwen3").check_accuracy("auto")


@pytest.mark.parametrize("name", ["glm4", "glm4_moe"])
def test_fast_numerics(adapted, name):
    subject = adapted(name)
    actual = subject.logits("float32", "--tp 3 --numerics fast")
    assert worst_error(actual, subject.expected) < 1e-3


def test_rank_32_on_32_ranks(tmp_path):
    recipe = Recipe("llama", heads(32, 4, 8) | {"hidden_size": 96, "num_hidden_layers": 1})
    base = write_checkpoint(recipe, tmp_path / "base")
    targets = ATTENTION + MLP + ENDS
    subject = Adapted(base, write_adapter(base, tmp_path / "lora", r=32, target_modules=targets))
    subject.check_accuracy("float32")
    subject.check_same_bits("float32", "--tp 32")


@pytest.mark.parametrize("target", ENDS)
def test_one_end_of_a_tied_model(base, tmp_path, target):
    adapter = write_adapter(base("qwen3"), tmp_path, target_modules=[target])
    subject = Adapted(base("qwen3"), adapter)
    subject.check_against_merged()
    subject.check_same_bits("float32", "--tp 2 --pp 2")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("mixtral", {"target_modules": "all-linear"}),
        ("qwen3_moe", {"target_modules": ATTENTION + MLP, "use_rslora": True}),
    ],
)
def test_targets_that_peft_works_out(base, tmp_path, name, options):
    subject = Adapted(base(name), write_adapter(base(name), tmp_path, **options))
    unmerged = subject.with_peft(load_reference(base(name)))
    assert worst_error(subject.on_one_rank("float32"), subject._forward(unmerged)) < 1e-3


def test_some_layers_only(base, tmp_path):
    options = {"target_modules": ["v_proj", "down_proj"], "layers_to_transform": [1]}
    subject = Adapted(base("llama"), write_adapter(base("llama"), tmp_path, **options))
    subject.check_against_merged()
    subject.check_same_bits("float32", "--pp 3")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_files(adapted, tmp_path, dtype):
    """The copies of embedding and head are rounded too, but the model's own stay in use."""

    def narrowed(folder, part):
        def narrow(tensors):
            return {name: t.to(dtype) if part in name else t for name, t in tensors.items()}

        adapter = rewrite_adapter(adapted("llama").adapter, tmp_path / folder, narrow)
        return Adapted(adapted("llama").folder, adapter)

    subject = narrowed("factors", "lora_")
    subject.check_accuracy("float32")
    check_twins(subject, narrowed("all", ""))


def test_config_as_windows_saves_it(adapted, tmp_path):
    original = adapted("llama")
    path = rewrite_adapter(original.adapter, tmp_path) / "adapter_config.json"
    text = json.dumps(json.loads(path.read_text()), indent=2)
    path.write_text(text, encoding="utf-8-sig", newline="\r\n")
    check_twins(original, Adapted(original.folder, tmp_path))


def check_twins(original, twin):
    """The same adapter on the same model, in other files."""
    assert twin.logits("float32", "--tp 3").tobytes() == original.on_one_rank("float32").tobytes()


def renaming(old, new):
    return lambda tensors: {name.replace(old, new): tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize(("in_model", "in_adapter"), [(True, False), (False, True), (True, True)])
def test_keys_with_or_without_language_model(adapted, tmp_path, in_model, in_adapter):
    original = adapted("qwen3_5_moe")
    base, adapter = original.folder, original.adapter
    if in_model:
        base = as_multimodal(base, tmp_path / "base")
    if in_adapter:
        nest = renaming(".model.layers.", ".model.language_model.layers.")
        adapter = rewrite_adapter(adapter, tmp_path / "lora", nest)
    check_twins(original, Adapted(base, adapter))


def test_one_pair_for_fused_queries_keys_and_values(adapted, tmp_path):
    def share_a(tensors):
        return {
            name: tensors[re.sub(r"[kv]_proj\.lora_A", "q_proj.lora_A", name)] for name in tensors
        }

    def as_bailing_saves_it(tensors):
        for query in [name for name in tensors if ".q_proj." in name]:
            parts = [tensors.pop(query.replace("q_proj", f"{kind}_proj")) for kind in "qkv"]
            fused = query.replace("self_attn.q_proj", "attention.query_key_value")
            tensors[fused] = parts[0] if "lora_A" in query else torch.cat(parts)
        tensors = renaming("self_attn.o_proj", "attention.dense")(tensors)
        return renaming("embed_tokens", "word_embeddings")(tensors)

    base = adapted("glm4_moe").folder
    apart = rewrite_adapter(adapted("glm4_moe").adapter, tmp_path / "apart", share_a)
    fused = rewrite_adapter(apart, tmp_path / "fused", as_bailing_saves_it)
    original = Adapted(base, apart)
    original.check_accuracy("float32")
    check_twins(original, Adapted(as_bailing(base, tmp_path / "bailing"), fused))


def stacks(tensors):
    """Yields the name of each stacked A, with it and its B."""
    for name in [name for name in tensors if re.search(r"\.experts\..*lora_A", name)]:
        yield name, tensors.pop(name), tensors.pop(name.replace("lora_A", "lora_B"))


@pytest.mark.parametrize("name", ["qwen3_moe", "square_experts"])
@pytest.mark.parametrize("parameters", [MIXTURE[1:], MIXTURE[1:2], MIXTURE[2:]], ids=" ".join)
def test_stacked_experts_in_both_orientations(base, tmp_path, name, parameters):
    experts = BASES[name].config["num_experts"]

    def as_peft_0_18(tensors):
        for key, a, b in stacks(tensors):
            a, b = a.unflatten(0, (experts, -1)), b.unflatten(1, (-1, experts))
            tensors[key] = b.permute(2, 1, 0).flatten(0, 1)
            tensors[key.replace("lora_A", "lora_B")] = a.permute(2, 1, 0).flatten(1, 2)
        return tensors

    new = write_adapter(
        base(name), tmp_path / "new", target_modules=[], target_parameters=parameters
    )
    old = rewrite_adapter(new, tmp_path / "old", as_peft_0_18, peft_version="0.18.1")
    subject = Adapted(base(name), new)
    subject.check_against_merged()
    check_twins(subject, Adapted(base(name), old))


@pytest.mark.parametrize(
    ("name", "module", "names"),
    [("mixtral", "block_sparse_moe", ["w1", "w3", "w2"]), ("qwen3_5_moe", "mlp", MLP)],
)
def test_a_pair_for_each_expert(base, tmp_path, name, module, names):
    """As adapters trained on transformers 4 have. The second checkpoint stacks its experts."""
    rank = 3

    def unstack(tensors):
        for key, a, b in stacks(tensors):
            layer, experts = key.split(".mlp.")[0], len(a) // rank
            parts = names[:2] if "base_layer" in key else names[2:]
            for expert in range(experts):
                for part, rows in zip(parts, b.chunk(len(parts)), strict=True):
                    at = f"{layer}.mlp.experts.{expert}.{part}"
                    tensors[f"{at}.lora_A.weight"] = a[expert * rank : (expert + 1) * rank]
                    tensors[f"{at}.lora_B.weight"] = rows[:, expert::experts]
        return renaming(".mlp.", f".{module}.")(tensors)

    options = {"r": rank, "target_modules": [], "target_parameters": MIXTURE}
    stacked = Adapted(base(name), write_adapter(base(name), tmp_path / "stacked", **options))
    stacked.check_accuracy("float32")
    config = {"target_modules": ["gate", *names], "target_parameters": None}
    apart = rewrite_adapter(stacked.adapter, tmp_path / "apart", unstack, **config)
    check_twins(stacked, Adapted(base(name), apart))
