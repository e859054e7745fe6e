"""Dense families that differ from Llama by switches."""

LLAMA = dict(
    vocab_size=101, hidden_size=60, num_attention_heads=6, num_key_value_heads=3, intermediate_size=53
)
LLAMA |= dict(num_hidden_layers=2, max_position_embeddings=256)
RMS = LLAMA | dict(rms_norm_eps=1e-2)
MULTIPLIERS = dict(
    embedding_multiplier=3.0, attention_multiplier=0.2, residual_multiplier=0.6, logits_scaling=1.5
)

CONFIGS = {"granite": RMS | MULTIPLIERS}
VARIANTS = {"granite": {"biases": dict(attention_bias=True, mlp_bias=True, tie_word_embeddings=True)}}
