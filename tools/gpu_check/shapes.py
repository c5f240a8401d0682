"""Configs for --load-format dummy."""

from tests.support.published import PUBLISHED, YARN, Config, decoder, experts

TIMED: dict[str, Config] = {
    "llama-3.1-8b": decoder("llama", (32, 4096, 32, 8, 14336, 128256), head_dim=128),
    "qwen3-30b-a3b": PUBLISHED["qwen3-30b-a3b"],
}
# In place of their sizes, on the emulator.
TINY = {
    "num_hidden_layers": 1,
    "hidden_size": 128,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 64,
    "intermediate_size": 128,
    "vocab_size": 200,
}
TINY_EXPERTS = experts(4, 2, 128)

# Recurrent state and the latent cache, each with experts.
SMALL_MIXTURES: dict[str, Config] = {
    "qwen3_5_moe": decoder(
        "qwen3_5_moe",
        (2, 128, 4, 2, 256, 1009),
        head_dim=64,
        layer_types=["linear_attention", "full_attention"],
        linear_num_key_heads=2,
        linear_num_value_heads=4,
        linear_key_head_dim=32,
        linear_value_head_dim=32,
        shared_expert_intermediate_size=128,
        **experts(8, 2, 384),
    ),
    "deepseek_v32": decoder(
        "deepseek_v32",
        (2, 128, 4, 4, 384, 1009),
        rope_scaling=YARN | {"mscale": 1, "mscale_all_dim": 1},
        q_lora_rank=64,
        kv_lora_rank=64,
        qk_nope_head_dim=32,
        qk_rope_head_dim=16,
        v_head_dim=32,
        index_n_heads=8,
        index_head_dim=32,
        index_topk=6,
        first_k_dense_replace=1,
        n_group=2,
        topk_group=1,
        **experts(8, 2, 384),
    ),
}
