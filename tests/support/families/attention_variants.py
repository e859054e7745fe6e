"""The families with latent attention, chunks or shared keys and values."""

from families import WINDOW

_BASE = dict(vocab_size=101, hidden_size=60, intermediate_size=53, num_hidden_layers=2)
_BASE |= dict(max_position_embeddings=256, rms_norm_eps=1e-2)

_LATENT = _BASE | dict(num_attention_heads=5, num_key_value_heads=5, q_lora_rank=19, kv_lora_rank=21)
_LATENT |= dict(qk_nope_head_dim=11, qk_rope_head_dim=6, v_head_dim=13)
_LATENT |= dict(n_routed_experts=6, num_experts_per_tok=2, moe_intermediate_size=17)
_YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64)

_LLAMA4 = _BASE | dict(num_attention_heads=6, num_key_value_heads=3, head_dim=14, intermediate_size_mlp=47)
_LLAMA4 |= dict(num_local_experts=5, interleave_moe_layer_step=2, no_rope_layer_interval=2)
_LLAMA4 |= dict(attention_chunk_size=WINDOW + 1, floor_scale=5, attn_scale=0.5)
_LLAMA4_VISION = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
_LLAMA4_VISION |= dict(
    image_size=4, patch_size=2, vision_output_dim=8, projector_input_dim=8, projector_output_dim=8
)

_GEMMA4 = _BASE | dict(num_attention_heads=6, num_key_value_heads=3, head_dim=12, global_head_dim=16)
_GEMMA4 |= dict(num_hidden_layers=4, layer_types=["sliding_attention", "full_attention"] * 2)
_GEMMA4 |= dict(num_kv_shared_layers=2, use_double_wide_mlp=True, sliding_window=WINDOW)
_GEMMA4 |= dict(vocab_size_per_layer_input=101, hidden_size_per_layer_input=7, final_logit_softcapping=5.0)
# Gemma 4 does not scale its scores. With a smaller epsilon, transformers' own rounding nears the tolerance.
_GEMMA4 |= dict(rms_norm_eps=0.1, eos_token_id=None)
_GEMMA4_VISION = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, head_dim=8, patch_size=2)
_GEMMA4_VISION |= dict(num_attention_heads=1, num_key_value_heads=1, position_embedding_size=4)
_GEMMA4_EXPERTS = dict(enable_moe_block=True, num_experts=5, top_k_experts=2, moe_intermediate_size=17)
_GEMMA4_EXPERTS |= dict(attention_k_eq_v=True, num_global_key_value_heads=2)
_GEMMA4_EXPERTS |= dict(
    hidden_size_per_layer_input=0, num_kv_shared_layers=0, use_bidirectional_attention="vision"
)

CONFIGS: dict[str, dict] = {
    "deepseek_v3": _LATENT | dict(first_k_dense_replace=1, n_group=3, topk_group=2),
    "gemma4": dict(text_config=_GEMMA4, vision_config=_GEMMA4_VISION),
    "gemma4_text": _GEMMA4,
    "glm4_moe_lite": _LATENT,
    "llama4": dict(text_config=_LLAMA4, vision_config=_LLAMA4_VISION),
    "llama4_text": _LLAMA4,
}

VARIANTS: dict[str, dict[str, dict]] = {
    "deepseek_v3": {
        "yarn": dict(rope_scaling=_YARN | dict(mscale=0.7, mscale_all_dim=1.3), attention_bias=True)
        | dict(n_shared_experts=2, norm_topk_prob=False, tie_word_embeddings=True),
        "whole-queries": dict(
            q_lora_rank=None, rope_interleave=False, first_k_dense_replace=0, hidden_act="gelu"
        ),
    },
    "gemma4": {"experts": dict(text_config=_GEMMA4 | _GEMMA4_EXPERTS, tie_word_embeddings=False)},
    "gemma4_text": {
        "keys-as-values": dict(attention_k_eq_v=True, attention_bias=True, use_double_wide_mlp=False)
        | dict(hidden_activation="silu", final_logit_softcapping=None, tie_word_embeddings=False),
    },
    "glm4_moe_lite": {
        "experts-first": dict(mlp_layer_types=["sparse", "dense"], n_group=2, rope_interleave=False)
    },
    "llama4": {"two-experts": dict(text_config=_LLAMA4 | dict(num_experts_per_tok=2, moe_layers=[0]))},
    "llama4_text": {
        "plain": dict(use_qk_norm=False, attn_temperature_tuning=False, attention_chunk_size=None)
        | dict(attention_bias=True, hidden_act="gelu", tie_word_embeddings=True),
        "chunks-without-rotation": dict(
            layer_types=["full_attention", "chunked_attention"], rope_scaling=_YARN
        ),
    },
}

REFUSED: dict[str, dict[str, dict]] = {
    "deepseek_v3": {
        "partial_rotary_factor": dict(partial_rotary_factor=0.5),
        "mscale_all_dim": dict(rope_scaling=_YARN | dict(factor=None, mscale_all_dim=1.0)),
    },
    "gemma4": {
        "is_causal": dict(text_config=_GEMMA4 | dict(use_bidirectional_attention="all")),
        "per_layer_config": dict(text_config=_GEMMA4 | dict(per_layer_config={1: dict(intermediate_size=9)})),
    },
    "gemma4_text": {
        "num_kv_shared_layers": dict(num_kv_shared_layers=3),
        "is_causal": dict(use_bidirectional_attention="all"),
    },
    "llama4_text": {
        "sliding_attention": dict(layer_types=["full_attention", "sliding_attention"]),
        "attention_chunk_size": dict(layer_types=["chunked_attention"] * 2, attention_chunk_size=None),
        "floor_scale": dict(floor_scale=0),
    },
}
