"""Llama, and the parts that its relatives share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

Rotate: TypeAlias = Callable[[Tensor], Tensor]
Attended: TypeAlias = tuple[Tensor, nn.Cache]
Attention: TypeAlias = Callable[[Config, Weights, Tensor, nn.Cache, Rotate, int | None], Attended]
Mlp: TypeAlias = Callable[[Config, Weights, Tensor], Tensor]


def head_dim(cfg: Config) -> int:
    return int(getattr(cfg, "head_dim", None) or cfg.hidden_size // cfg.num_attention_heads)


def rotary(cfg: Config, cache: nn.Cache, width: int, parameters: Mapping[str, Any] | None = None) -> Rotate:
    own = parameters or getattr(cfg, "rope_parameters", None) or {}
    if own.get("partial_rotary_factor", getattr(cfg, "partial_rotary_factor", None)) not in (None, 1):
        raise nx.Error(f"partial_rotary_factor is not supported, as {cfg.model_type} rotates whole heads")
    return nn.rotary(cfg, cache, width, parameters)


def qkv(cfg: Config, w: Weights, x: Tensor, bias: bool) -> tuple[Tensor, Tensor, Tensor]:
    heads, kv_heads = nx.heads(cfg.num_attention_heads, cfg.num_key_value_heads)
    q = nn.linear(w["q_proj"], x, (heads, head_dim(cfg)), bias=bias)
    k = nn.linear(w["k_proj"], x, (kv_heads, head_dim(cfg)), bias=bias)
    v = nn.linear(w["v_proj"], x, (kv_heads, head_dim(cfg)), bias=bias)
    return q, k, v


def attention(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Rotate, window: int | None
) -> Attended:
    bias = getattr(cfg, "attention_bias", False)
    q, k, v = qkv(cfg, w, x, bias)
    out, cache = cache.attend(rotate(q), rotate(k), v, window=window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=bias), cache


def gated(w: Weights, x: Tensor, width: int, activation: str, bias: bool = False) -> Tensor:
    gate = nn.linear(w["gate_proj"], x, nx.split(width), bias=bias)
    up = nn.linear(w["up_proj"], x, nx.split(width), bias=bias)
    return nn.linear(w["down_proj"], nn.activation(activation, gate) * up, x.shape[-1], bias=bias)


def mlp(cfg: Config, layer: Weights, x: Tensor) -> Tensor:
    return gated(layer["mlp"], x, cfg.intermediate_size, cfg.hidden_act, getattr(cfg, "mlp_bias", False))


@nx.architecture("llama")
def llama(
    cfg: Config,
    w: Weights,
    ids: Tensor,
    cache: nn.Cache,
    attention: Attention = attention,
    mlp: Mlp = mlp,
    windows: Sequence[int | None] | None = None,
    rotary: Callable[[Config, nn.Cache, int], Rotate] = rotary,
) -> nx.Forward:
    """A relative passes the parts in which it differs, and each layer's window."""
    table, head = w.tied("model.embed_tokens", "lm_head", cfg.tie_word_embeddings)
    x = nn.embedding(table, ids, nx.split(cfg.vocab_size), cfg.hidden_size)
    rotate = rotary(cfg, cache, head_dim(cfg))
    for n, window in enumerate(windows or [None] * cfg.num_hidden_layers):
        layer = w["model.layers"][n]
        normed = nn.rms_norm(layer["input_layernorm"], x, cfg.rms_norm_eps)
        out, cache = attention(cfg, layer["self_attn"], normed, cache, rotate, window)
        x = x + out
        x = x + mlp(cfg, layer, nn.rms_norm(layer["post_attention_layernorm"], x, cfg.rms_norm_eps))
        nx.tap(layer.path, x)
    x = nn.rms_norm(w["model.norm"], x, cfg.rms_norm_eps)
    return x, lambda x: nn.head(head, x, cfg.vocab_size), cache
