"""The families of release 0.1, and LFM2."""

from families import WINDOW

_GPT = dict(vocab_size=101, n_embd=60, n_head=5, n_layer=2, n_positions=256, layer_norm_epsilon=1e-2)
_PLAIN = dict(
    vocab_size=101, hidden_size=60, num_attention_heads=5, num_hidden_layers=2, max_position_embeddings=256
)
_GROUPED = _PLAIN | dict(
    num_attention_heads=6, num_key_value_heads=3, intermediate_size=53, rms_norm_eps=1e-2
)
_GEMMA = _GROUPED | dict(head_dim=12, query_pre_attn_scalar=7, sliding_window=WINDOW)
_GEMMA3 = _GEMMA | dict(sliding_window_pattern=2, rope_theta=500.0, rope_local_base_freq=50.0)
_VISION = dict(
    hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=4, patch_size=2
)
_SLIDING = dict(use_sliding_window=True, sliding_window=WINDOW, max_window_layers=1)

CONFIGS: dict[str, dict] = {
    "bloom": dict(vocab_size=101, hidden_size=60, n_head=5, n_layer=2, layer_norm_epsilon=1e-2),
    "gemma2": _GEMMA | dict(attn_logit_softcapping=3.0, final_logit_softcapping=5.0),
    "gemma3": dict(text_config=_GEMMA3, vision_config=_VISION, mm_tokens_per_image=1),
    "gemma3_text": _GEMMA3,
    "gpt2": _GPT,
    "gpt_neox": _PLAIN | dict(intermediate_size=53, rotary_pct=0.5, layer_norm_eps=1e-2),
    "gptj": _GPT | dict(rotary_dim=6),
    "lfm2": _PLAIN
    | dict(num_attention_heads=6, num_key_value_heads=3, full_attn_idxs=[1], norm_eps=1e-2)
    | dict(intermediate_size=53, block_auto_adjust_ff_dim=False),
    "llama": _GROUPED | dict(head_dim=14),
    "mistral": _GROUPED | dict(sliding_window=WINDOW),
    "mixtral": _GROUPED | dict(num_local_experts=5, num_experts_per_tok=2),
    "opt": _PLAIN | dict(ffn_dim=53),
    "phi3": _GROUPED | dict(hidden_size=48, num_attention_heads=4, num_key_value_heads=2),
    "qwen2": _GROUPED,
    "qwen3": _GROUPED | dict(head_dim=14),
}

VARIANTS: dict[str, dict[str, dict]] = {
    "bloom": {
        "normed-residual": dict(apply_residual_connection_post_layernorm=True, tie_word_embeddings=False),
        "four-heads": dict(n_head=4, pretraining_tp=2),
    },
    "gemma2": {
        "no-caps": dict(attn_logit_softcapping=None, final_logit_softcapping=None, attention_bias=True),
        "layer-types": dict(
            layer_types=["full_attention", "sliding_attention"],
            hidden_activation="gelu",
            tie_word_embeddings=False,
        ),
    },
    "gemma3": {"untied": dict(tie_word_embeddings=False)},
    "gemma3_text": {
        "scaled-rope": dict(rope_scaling=dict(rope_type="linear", factor=8.0), final_logit_softcapping=5.0),
        "all-sliding": dict(sliding_window_pattern=6, attention_bias=True, tie_word_embeddings=False),
    },
    "gpt2": {
        "unscaled": dict(scale_attn_weights=False, n_inner=53, activation_function="gelu"),
        "scaled-by-depth": dict(
            scale_attn_by_inverse_layer_idx=True, reorder_and_upcast_attn=True, tie_word_embeddings=False
        ),
    },
    "gpt_neox": {
        "sequential": dict(use_parallel_residual=False, attention_bias=False, hidden_act="gelu_fast"),
        "whole-rotary": dict(rotary_pct=1.0, rotary_emb_base=500, tie_word_embeddings=True),
    },
    "gptj": {"tied": dict(tie_word_embeddings=True, rotary_dim=12, n_inner=53, activation_function="relu")},
    "lfm2": {
        "long-convolution": dict(conv_L_cache=19, conv_bias=True, tie_word_embeddings=False),
        "adjusted-width": dict(
            block_auto_adjust_ff_dim=True, block_ffn_dim_multiplier=1.5, block_multiple_of=7, conv_L_cache=1
        ),
    },
    "llama": {
        "biases": dict(attention_bias=True, mlp_bias=True, hidden_act="gelu", tie_word_embeddings=True),
        "one-kv-head": dict(num_key_value_heads=1, head_dim=None),
        "llama3-rope": dict(
            rope_theta=500.0,
            rope_scaling=dict(
                rope_type="llama3",
                factor=8.0,
                low_freq_factor=1.0,
                high_freq_factor=4.0,
                original_max_position_embeddings=32,
            ),
        ),
    },
    "mistral": {"no-window": dict(sliding_window=None, head_dim=14)},
    "mixtral": {
        "window": dict(sliding_window=WINDOW, head_dim=14, num_experts_per_tok=3),
        "one-expert-a-token": dict(num_experts_per_tok=1, hidden_act="gelu"),
    },
    "opt": {
        "350m": dict(do_layer_norm_before=False, word_embed_proj_dim=22),
        "bare": dict(enable_bias=False, layer_norm_elementwise_affine=False, tie_word_embeddings=False),
        "no-last-norm": dict(_remove_final_layer_norm=True, activation_function="gelu"),
    },
    "phi3": {
        "partial-rotary": dict(partial_rotary_factor=0.5, sliding_window=WINDOW, tie_word_embeddings=True)
    },
    "qwen2": {
        "window-on": _SLIDING | dict(tie_word_embeddings=True),
        "window-off": _SLIDING | dict(use_sliding_window=False),
        "yarn": dict(rope_scaling=dict(type="yarn", factor=4.0, original_max_position_embeddings=64)),
    },
    "qwen3": {"window-on": _SLIDING | dict(attention_bias=True, tie_word_embeddings=True)},
}

REFUSED: dict[str, dict[str, dict]] = {
    "bloom": {"slow_but_exact": dict(slow_but_exact=True, pretraining_tp=2)},
    "gemma2": {"use_bidirectional_attention": dict(use_bidirectional_attention=True)},
    "gemma3": {
        "final_logit_softcapping": dict(text_config=dict(final_logit_softcapping=30.0)),
        "is_causal": dict(text_config=dict(is_causal=False)),
    },
    "gemma3_text": {
        "partial_rotary_factor": dict(partial_rotary_factor=0.5),
        "use_bidirectional_attention": dict(use_bidirectional_attention=True),
        "attn_logit_softcapping": dict(attn_logit_softcapping=50.0),
    },
    "gpt2": {
        "add_cross_attention": dict(add_cross_attention=True),
        "gelu_newest": dict(activation_function="gelu_newest"),
    },
    "llama": {
        "is_causal": dict(is_causal=False),
        "partial_rotary_factor": dict(partial_rotary_factor=0.5),
        "spiral": dict(rope_scaling=dict(rope_type="spiral", factor=2.0)),
        "rope_theta": dict(rope_theta=0),
        "factor": dict(rope_scaling=dict(rope_type="linear", factor=None)),
    },
    "mixtral": {"6 of 5 experts": dict(num_experts_per_tok=6)},
    "qwen2": {"chunked_attention": dict(layer_types=["full_attention", "chunked_attention"])},
    "qwen3": {"sliding_window": dict(layer_types=["full_attention", "sliding_attention"])},
}
