"""An adapter is applied whole, or refused with the cause."""

import pytest
import torch

from tests.e2e.checkpoints import Recipe, write_checkpoint
from tests.support.processes import run
from tests.worker.adapters.adapters import BASES, rewrite_adapter, write_adapter

LAYER = "base_model.model.model.layers.1."
QUERY_A = f"{LAYER}self_attn.q_proj.lora_A.weight"


@pytest.fixture
def refusal(base, tmp_path):
    def refuse(adapter):
        out = tmp_path / "logits.safetensors"
        flags = ["--token-ids", "1,2", "--out", out, "--lora", adapter]
        error = run("logits", base("llama"), *flags, status=1).stderr
        assert not out.exists()
        return error

    return refuse


@pytest.fixture
def edited(adapted, tmp_path):
    return lambda *change, **config: rewrite_adapter(
        adapted("llama").adapter, tmp_path / "lora", *change, **config
    )


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("use_dora", True),
        ("lora_bias", True),
        ("bias", "all"),
        ("modules_to_save", ["lm_head"]),
        ("trainable_token_indices", [3, 4]),
        ("init_lora_weights", "pissa"),
        ("layer_replication", [[0, 2], [1, 3]]),
    ],
)
def test_variants_that_peft_saves(base, refusal, tmp_path, key, value):
    adapter = write_adapter(base("llama"), tmp_path, target_modules=["q_proj"], **{key: value})
    assert f"adapter_config.json: {key} is " in refusal(adapter)


def test_every_obstacle_is_named_at_once(edited, refusal):
    config = {
        "peft_type": "ADALORA",
        "fan_in_fan_out": True,
        "alora_invocation_tokens": [1],
        "use_qalora": True,
        "use_bdlora": {"nblocks": 2},
        "future_config": {"depth": 2},
        "lora_alpha": "16",
    }
    extra = f"{LAYER}input_layernorm.weight"
    error = refusal(edited(lambda tensors: tensors | {extra: torch.ones(78)}, **config))
    for key in config:
        assert f"{key} is " in error
    assert extra in error


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"r": 0}, "r is 0, but must be an integer from 1 to 1024"),
        ({"r": 6}, "has shape [5, 78], not [6, 78]"),
        ({"alpha_pattern": {"(q_proj": 2}}, "is not a regular expression"),
        ({"rank_pattern": {"q_proj": "x"}}, 'rank_pattern.q_proj is "x"'),
    ],
)
def test_wrong_config(edited, refusal, config, message):
    assert message in refusal(edited(**config))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: {}, "holds no LoRA tensors"),
        (lambda t: {k: v for k, v in t.items() if k != QUERY_A}, "q_proj.lora_B.weight lacks"),
        (lambda t: t | {QUERY_A: t[QUERY_A].int()}, f"{QUERY_A} has type I32"),
        (lambda t: t | {QUERY_A: t[QUERY_A].flatten()}, f"{QUERY_A} has shape [234]"),
        (lambda t: t | {QUERY_A: t[QUERY_A] / 0}, f"{QUERY_A} holds NaN or infinity"),
        (
            lambda t: {k.replace("mlp.up_proj", "mlp.fc1"): v for k, v in t.items()},
            "no linear layer of this model: base_model.model.model.layers.0.mlp.fc1.lora_A.weight",
        ),
        (
            lambda t: t | {QUERY_A.replace("layers", "language_model.layers"): t[QUERY_A]},
            f"no linear layer of this model: {QUERY_A}",
        ),
        (
            lambda t: {k: v + 0.01 * ("embed_tokens.base_layer" in k) for k, v in t.items()},
            "embed_tokens.base_layer.weight differs from the model's",
        ),
    ],
)
def test_wrong_tensors(edited, refusal, change, message):
    assert message in refusal(edited(change))


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        ({"hidden_size": 72}, "q_proj.lora_A.weight has shape [5, 72], not [5, 78]"),
        ({"vocab_size": 215}, "embed_tokens.base_layer.weight has shape [215, 78], not [211, 78]"),
        ({"num_hidden_layers": 4}, "layers.3.self_attn.q_proj.lora_A.weight"),
        ({"num_hidden_layers": 2}, "a model with fewer layers"),
    ],
)
def test_adapter_for_another_model(refusal, tmp_path, sizes, message):
    other = write_checkpoint(Recipe("llama", BASES["llama"].config | sizes), tmp_path / "other")
    targets = ["q_proj", "embed_tokens"] if "vocab_size" in sizes else ["q_proj"]
    assert message in refusal(write_adapter(other, tmp_path / "lora", target_modules=targets))


def test_wrong_files(edited, refusal):
    adapter = edited()
    weights = adapter / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-100])
    assert "adapter_model.safetensors" in refusal(adapter)
    weights.rename(adapter / "adapter_model.bin")
    assert "only adapter_model.bin" in refusal(adapter)
    (adapter / "adapter_config.json").write_text("{")
    assert "adapter_config.json" in refusal(adapter)
    (adapter / "adapter_config.json").unlink()
    assert "adapter_config.json" in refusal(adapter)
