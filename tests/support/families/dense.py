"""Dense families that differ from Llama by switches."""

from families import WINDOW

SIZES = dict(vocab_size=101, hidden_size=60, num_attention_heads=6, num_hidden_layers=2)
LLAMA = SIZES | dict(num_key_value_heads=3, intermediate_size=53, max_position_embeddings=256)
RMS = LLAMA | dict(rms_norm_eps=1e-2)
MULTIPLIERS = dict(
    embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.6, logits_scaling=1.5
)
ONE_WINDOW = dict(sliding_window=WINDOW, layer_types=["sliding_attention", "full_attention"])
YARN = dict(rope_type="yarn", factor=16.0, original_max_position_embeddings=16)
MINISTRAL3 = RMS | dict(
    head_dim=14,
    rope_parameters=YARN | dict(rope_theta=500.0, llama_4_scaling_beta=0.4, mscale=1.0, mscale_all_dim=1.0),
)
PIXTRAL = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1, head_dim=8)
QWEN_VISION = dict(hidden_size=8, intermediate_size=8, depth=1, num_heads=1, out_hidden_size=60)
QWEN_VISION |= dict(patch_size=2, num_position_embeddings=4, deepstack_visual_indexes=[0])
MROPE = dict(rope_type="default", rope_theta=500.0, mrope_section=[3, 2, 2], mrope_interleaved=True)
NEW_FALCON = dict(new_decoder_architecture=True, num_kv_heads=2)

CONFIGS = {
    "cohere2": LLAMA | ONE_WINDOW | dict(layer_norm_eps=1e-2, logit_scale=0.7),
    "falcon": SIZES
    | NEW_FALCON
    | dict(ffn_hidden_size=53, layer_norm_epsilon=1e-2, max_position_embeddings=256),
    "gemma": RMS | dict(head_dim=14, hidden_act="gelu"),
    "granite": RMS | MULTIPLIERS,
    "ministral": RMS | ONE_WINDOW | dict(head_dim=14),
    "ministral3": MINISTRAL3,
    "mistral3": dict(text_config=MINISTRAL3 | dict(model_type="ministral3"), vision_config=PIXTRAL),
    "mpt": dict(vocab_size=101, d_model=60, n_heads=5, n_layers=2, max_seq_len=256, layer_norm_epsilon=1e-2),
    "olmo2": RMS,
    "olmo3": RMS | ONE_WINDOW | dict(rope_theta=500.0, rope_scaling=YARN),
    "phi": LLAMA | dict(layer_norm_eps=1e-2, partial_rotary_factor=0.4),
    "qwen3_vl": dict(text_config=RMS | dict(head_dim=14, rope_parameters=MROPE), vision_config=QWEN_VISION),
    "smollm3": RMS | dict(no_rope_layer_interval=2),
    "starcoder2": LLAMA | dict(norm_epsilon=1e-2, sliding_window=WINDOW),
}

VARIANTS = {
    "cohere2": {
        "pattern": dict(layer_types=None, sliding_window_pattern=2, rope_theta=500.0),
        "biases": dict(attention_bias=True, hidden_act="gelu", tie_word_embeddings=False),
    },
    "falcon": {
        "7b": dict(new_decoder_architecture=False, num_kv_heads=None),
        "11b": dict(num_ln_in_parallel_attn=1, bias=True, activation="relu", tie_word_embeddings=False),
        "refined-web": dict(
            new_decoder_architecture=False,
            num_kv_heads=None,
            multi_query=False,
            parallel_attn=False,
            alibi=True,
            bias=True,
        ),
    },
    "gemma": {"biases": dict(attention_bias=True, num_key_value_heads=1, tie_word_embeddings=False)},
    "granite": {"biases": dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)},
    "ministral": {"all-sliding": dict(layer_types=None, tie_word_embeddings=True)},
    "ministral3": {"window": dict(sliding_window=WINDOW, tie_word_embeddings=True)},
    "mistral3": {
        "mistral": dict(text_config=RMS | dict(model_type="mistral", head_dim=14), tie_word_embeddings=False)
    },
    "mpt": {
        "clipped": dict(
            attn_config=dict(clip_qkv=1.5, softmax_scale=0.2), n_heads=4, tie_word_embeddings=False
        )
    },
    "olmo2": {"biases": dict(attention_bias=True, num_key_value_heads=1, tie_word_embeddings=True)},
    "olmo3": {"all-sliding": dict(layer_types=None, attention_bias=True, tie_word_embeddings=True)},
    "phi": {"normed-heads": dict(qk_layernorm=True, hidden_act="relu", tie_word_embeddings=True)},
    "qwen3_vl": {
        "tied": dict(
            text_config=RMS | dict(head_dim=14, attention_bias=True, rope_parameters=MROPE | YARN),
            tie_word_embeddings=True,
        )
    },
    "smollm3": {
        "window": dict(use_sliding_window=True, sliding_window=WINDOW, no_rope_layers=[0, 1]),
        "biases": dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=False),
    },
    "starcoder2": {"bare": dict(use_bias=False, sliding_window=None, head_dim=14, tie_word_embeddings=False)},
}

REFUSED = {
    "falcon": {
        "parallel_attn": dict(parallel_attn=False),
        "num_ln_in_parallel_attn": dict(num_ln_in_parallel_attn=3),
        "num_kv_heads": dict(new_decoder_architecture=False, multi_query=False),
    },
    "gemma": {"use_bidirectional_attention": dict(use_bidirectional_attention=True)},
    "ministral3": {"llama_4_scaling_beta": dict(rope_parameters=YARN | dict(rope_theta=500.0))},
    "mistral3": {"'qwen2'": dict(text_config=RMS | dict(model_type="qwen2"))},
    "mpt": {
        name: {name: value}
        for name, value in dict(
            expansion_ratio=2, no_bias=False, logit_scale=0.5, norm_type="rmsnorm"
        ).items()
    }
    | {
        name: dict(attn_config={name: value})
        for name, value in dict(
            attn_type="multiquery_attention", alibi=False, alibi_bias_max=16, prefix_lm=True, qk_ln=True
        ).items()
    },
    "smollm3": {
        "no_rope_layers": dict(no_rope_layers=[1], layer_types=["full_attention"] * 2),
        "use_sliding_window": ONE_WINDOW,
    },
}
