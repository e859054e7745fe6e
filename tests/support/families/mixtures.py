"""The families with mixtures of experts and ordinary attention."""

from families import WINDOW

_SIZES = dict(
    vocab_size=101,
    hidden_size=60,
    intermediate_size=53,
    num_hidden_layers=2,
    num_attention_heads=6,
    num_key_value_heads=3,
    num_experts_per_tok=3,
    max_position_embeddings=256,
)
_RMS = _SIZES | dict(rms_norm_eps=1e-2)
_YARN = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, truncate=False)

CONFIGS: dict[str, dict] = {
    "glm4_moe": _RMS
    | dict(head_dim=12, moe_intermediate_size=19, n_routed_experts=12, n_group=4, topk_group=2)
    | dict(routed_scaling_factor=1.5, attention_bias=True),
    "gpt_oss": _RMS
    | dict(head_dim=14, num_local_experts=7, sliding_window=WINDOW, swiglu_limit=1.5, swiglu_alpha=1.3)
    | dict(rope_parameters=_YARN),
    "granitemoe": _RMS
    | dict(num_local_experts=7, embedding_multiplier=3.0, attention_multiplier=0.2)
    | dict(residual_multiplier=0.6, logits_scaling=1.5),
    "lfm2_moe": _SIZES
    | dict(layer_types=["conv", "full_attention"], num_dense_layers=1, norm_eps=1e-2)
    | dict(num_experts=7, moe_intermediate_size=19, routed_scaling_factor=1.5),
    "minimax_m2": _RMS | dict(head_dim=12, rotary_dim=6, num_local_experts=7),
    "qwen3_moe": _RMS | dict(head_dim=14, num_experts=7, moe_intermediate_size=19, norm_topk_prob=True),
}

VARIANTS: dict[str, dict[str, dict]] = {
    "glm4_moe": {
        "normed-heads": dict(
            use_qk_norm=True, attention_bias=False, n_shared_experts=2, n_group=1, topk_group=1
        ),
        "no-shared-expert": dict(n_shared_experts=0, first_k_dense_replace=0, norm_topk_prob=False)
        | dict(hidden_act="gelu", partial_rotary_factor=1.0),
    },
    "gpt_oss": {
        # The published models are as wide as their experts, so shapes alone say little of the layout.
        "square": dict(intermediate_size=60, attention_bias=False, tie_word_embeddings=True)
        | dict(layer_types=["full_attention", "sliding_attention"]),
    },
    "granitemoe": {"biased": dict(attention_bias=True, hidden_act="gelu", tie_word_embeddings=True)},
    "lfm2_moe": {
        "plain-router": dict(use_expert_bias=False, norm_topk_prob=False, num_dense_layers=0, conv_bias=True),
    },
    "minimax_m2": {
        "whole-heads": dict(rotary_dim=12, num_key_value_heads=1, hidden_act="gelu", tie_word_embeddings=True)
    },
    "qwen3_moe": {
        "some-dense": dict(num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[1])
        | dict(norm_topk_prob=False, hidden_act="gelu"),
        "window": dict(use_sliding_window=True, sliding_window=WINDOW, attention_bias=True, num_experts=0),
    },
}

REFUSED: dict[str, dict[str, dict]] = {
    "glm4_moe": {"do not divide into 5 groups": dict(n_group=5)},
    "lfm2_moe": {"layer_types": dict(layer_types=None)},
    "qwen3_moe": {"decoder_sparse_step": dict(decoder_sparse_step=0)},
}
