"""Llama, and the parts that its relatives share."""

from collections.abc import Callable

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn


def attention(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Callable[[Tensor], Tensor]
) -> tuple[Tensor, nn.Cache]:
    heads, kv_heads = nx.heads(cfg.num_attention_heads, cfg.num_key_value_heads)
    q = nn.linear(w["q_proj"], x, (heads, cfg.head_dim), bias=cfg.attention_bias)
    k = nn.linear(w["k_proj"], x, (kv_heads, cfg.head_dim), bias=cfg.attention_bias)
    v = nn.linear(w["v_proj"], x, (kv_heads, cfg.head_dim), bias=cfg.attention_bias)
    out, cache = cache.attend(rotate(q), rotate(k), v)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def mlp(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    gate = nn.linear(w["gate_proj"], x, nx.split(cfg.intermediate_size), bias=cfg.mlp_bias)
    up = nn.linear(w["up_proj"], x, nx.split(cfg.intermediate_size), bias=cfg.mlp_bias)
    return nn.linear(
        w["down_proj"], nn.activation(cfg.hidden_act, gate) * up, cfg.hidden_size, bias=cfg.mlp_bias
    )


@nx.architecture("llama")
def llama(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    table, head = w.tied("model.embed_tokens", "lm_head", cfg.tie_word_embeddings)
    x = nn.embedding(table, ids, nx.split(cfg.vocab_size), cfg.hidden_size)
    rotate = nn.rotary(cfg, cache, cfg.head_dim)
    for n in range(cfg.num_hidden_layers):
        layer = w["model.layers"][n]
        normed = nn.rms_norm(layer["input_layernorm"], x, cfg.rms_norm_eps)
        out, cache = attention(cfg, layer["self_attn"], normed, cache, rotate)
        x = x + out
        x = x + mlp(cfg, layer["mlp"], nn.rms_norm(layer["post_attention_layernorm"], x, cfg.rms_norm_eps))
        nx.tap(layer.path, x)
    x = nn.rms_norm(w["model.norm"], x, cfg.rms_norm_eps)
    return x, lambda x: nn.head(head, x, cfg.vocab_size), cache
