"""Families with recurrent state."""

from .dense import LLAMA, MULTIPLIERS, RMS

_HYBRID = dict(layer_types=["linear_attention", "full_attention"])
_QWEN = RMS | _HYBRID | dict(head_dim=16, partial_rotary_factor=0.5, linear_conv_kernel_dim=3)
_QWEN |= dict(
    linear_num_key_heads=2, linear_num_value_heads=6, linear_key_head_dim=7, linear_value_head_dim=9
)
_MIXTURE = dict(
    num_experts=5, num_experts_per_tok=2, moe_intermediate_size=19, shared_expert_intermediate_size=23
)
_VISION = dict(depth=1, hidden_size=8, intermediate_size=8, num_heads=1, out_hidden_size=60)
_VISION |= dict(patch_size=2, num_position_embeddings=4)
_NEMOTRON = {key: value for key, value in LLAMA.items() if key != "num_hidden_layers"}
_NEMOTRON |= dict(hybrid_override_pattern="M*E-", head_dim=14, layer_norm_epsilon=1e-2, chunk_size=8)
_NEMOTRON |= dict(
    mamba_num_heads=6, mamba_head_dim=9, n_groups=2, ssm_state_size=7, routed_scaling_factor=1.5
)
_NEMOTRON |= dict(n_routed_experts=6, moe_intermediate_size=19, moe_shared_expert_intermediate_size=23)
_GRANITE = RMS | MULTIPLIERS | _HYBRID | dict(num_local_experts=5, shared_intermediate_size=23)
_GRANITE |= dict(mamba_n_heads=10, mamba_d_state=7, mamba_chunk_size=8)
_KIMI = RMS | _HYBRID | dict(num_key_value_heads=6, linear_num_heads=5, linear_head_dim=9)
_KIMI |= dict(kv_lora_rank=13, qk_rope_head_dim=4, qk_nope_head_dim=7, v_head_dim=11)
_KIMI |= dict(num_experts=6, num_experts_per_token=2, moe_intermediate_size=19)

CONFIGS = {
    "kimi_linear": _KIMI,
    "granitemoehybrid": _GRANITE,
    "mamba2": dict(vocab_size=101, hidden_size=33, num_hidden_layers=2, layer_norm_epsilon=1e-2)
    | dict(num_heads=6, head_dim=11, n_groups=2, state_size=7, chunk_size=8),
    "nemotron_h": _NEMOTRON,
    "qwen3_5": dict(text_config=_QWEN, vision_config=_VISION),
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe": dict(text_config=_QWEN | _MIXTURE, vision_config=_VISION),
    "qwen3_5_moe_text": _QWEN | _MIXTURE,
    "qwen3_next": _QWEN | _MIXTURE,
}

_BIASED = dict(attention_bias=True, tie_word_embeddings=True, hidden_act="gelu")
VARIANTS = {
    "granitemoehybrid": {
        "dense-with-rotary": _BIASED | dict(num_local_experts=0, position_embedding_type="rope"),
        "groups": dict(mamba_n_groups=5, mamba_proj_bias=True, mamba_conv_bias=False, mamba_d_conv=2)
        | dict(layer_types=["attention", "mamba"], time_step_limit=(0.5, 1.0)),
    },
    "kimi_linear": {
        # transformers never ties this family's head.
        "biases": _BIASED
        | dict(
            tie_word_embeddings=False, q_lora_rank=17, num_expert_group=3, topk_group=2, moe_renormalize=False
        ),
        "published-keys": dict(
            layer_types=None,
            first_k_dense_replace=0,
            linear_attn_config=dict(
                full_attn_layers=[1], kda_layers=[2], head_dim=7, num_heads=3, short_conv_kernel_size=3
            ),
        ),
    },
    "mamba2": {
        "one-group": dict(n_groups=1, use_bias=True, use_conv_bias=False, tie_word_embeddings=True),
        "limited-steps": dict(
            time_step_limit=(0.5, 1.0), conv_kernel=2, hidden_act="relu", residual_in_fp32=False
        ),
    },
    "nemotron_h": {
        "latent-experts": dict(moe_latent_size=17, mlp_bias=True, use_bias=True, norm_topk_prob=False),
        "expert-groups": dict(n_group=3, topk_group=2, mlp_hidden_act="silu", use_conv_bias=False),
    },
    "qwen3_5": {"tied": dict(tie_word_embeddings=True)},
    "qwen3_5_text": {
        "biases": _BIASED | dict(linear_num_value_heads=2, linear_conv_kernel_dim=5),
        "interval": dict(layer_types=None, full_attention_interval=2, partial_rotary_factor=1.0),
    },
    "qwen3_5_moe": {"tied": dict(tie_word_embeddings=True)},
    "qwen3_5_moe_text": {"biases": _BIASED | dict(num_experts_per_tok=3)},
    "qwen3_next": {
        "some-dense": dict(mlp_only_layers=[0], norm_topk_prob=False),
        "every-other": _BIASED | dict(decoder_sparse_step=2, linear_num_key_heads=3),
    },
}

_SLIDING = {"sliding_attention": dict(layer_types=["linear_attention", "sliding_attention"])}
REFUSED = {
    "granitemoehybrid": _SLIDING | {"shared_intermediate_size": dict(shared_intermediate_size=0)},
    "kimi_linear": _SLIDING
    | {
        "mla_use_nope": dict(mla_use_nope=False),
        "mlp_layer_types": dict(mlp_layer_types=["dense"]),
        "scoring_func": dict(scoring_func="softmax"),
    },
    "nemotron_h": {
        "sliding_window": dict(sliding_window=8),
        "attention_bias": dict(attention_bias=True),
        "mamba_proj_bias": dict(mamba_proj_bias=True),
    },
    "mamba2": {"rms_norm": dict(rms_norm=False)},
    "qwen3_5_text": _SLIDING | {"attn_output_gate": dict(attn_output_gate=False)},
    "qwen3_next": {"linear_num_value_heads": dict(linear_num_value_heads=5)},
}
