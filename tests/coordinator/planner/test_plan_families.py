"""Full-size plans of the families whose layers differ most from one another."""

import json

import pytest
import torch
import transformers

from tests.e2e.checkpoints import edit_json, model_class
from tests.support.processes import run
from tests.support.published import BLOCK_FP8

# transformers' defaults are the published sizes, but for these.
SIZES = {
    "gpt_oss": {},
    "gemma4_text": {
        "hidden_size": 2816,
        "intermediate_size": 2112,
        "num_attention_heads": 16,
        "num_key_value_heads": 8,
        "num_global_key_value_heads": 2,
        "attention_k_eq_v": True,
        "hidden_size_per_layer_input": 0,
        "enable_moe_block": True,
        "num_experts": 128,
        "top_k_experts": 8,
        "moe_intermediate_size": 704,
    },
    "glm_moe_dsa": {"index_topk_freq": 4, "index_skip_topk_offset": 3},
    "glm5_next": {"text_config": {"index_kpool": 4}},
    "deepseek_v4": {},
    "kimi_linear": {},
    "minimax_m3_vl_text": {"partial_rotary_factor": 0.5},
    "minimax_m2": {},
    "mimo_v2_flash": {},
    "qwen3_next": {},
}
STORED_BUFFERS = ("e_score_correction_bias", "layer_scalar")


@pytest.mark.parametrize("name", SIZES)
def test_counts_every_weight_and_deals_them_evenly(name, tmp_path):
    config = transformers.AutoConfig.for_model(name, **SIZES[name])
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = model_class(config).from_config(config)
    buffers = [buffer for key, buffer in model.named_buffers() if key.endswith(STORED_BUFFERS)]
    weights = [weight for key, weight in model.named_parameters() if "visual" not in key]
    count = sum(tensor.numel() for tensor in weights + buffers)

    for ranks in (1, 3, 7, 16):
        plan = json.loads(run("plan", tmp_path, "--json", "--tp", ranks).stdout)
        assert plan["parameters"] == count
        held = [rank["weight_bytes"] for rank in plan["ranks"]]
        # Routers, latents and KV heads are copied, and vectors are held in F32.
        assert 2 * count <= sum(held) < 2 * count * (1.005 + 0.01 * (ranks - 1))
        assert max(held) < 1.15 * sum(held) / ranks


def test_windows_do_not_count_for_each_token(tmp_path):
    transformers.AutoConfig.for_model("gpt_oss").save_pretrained(tmp_path)
    # Keys and values of 8 heads of 64, in 16 bits, in the 18 layers without a window.
    assert "36.0 KiB per token of context and up to" in run("plan", tmp_path).stdout


def test_experts_that_could_not_load_are_not_planned_as_floats(tmp_path):
    transformers.AutoConfig.for_model("gpt_oss").save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config=BLOCK_FP8)
    assert "gate_up_proj is stored transposed" in run("plan", tmp_path, status=1).stderr
