"""The parts that several families share."""

from collections.abc import Callable, Mapping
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


def gated(w: Weights, x: Tensor, width: int, activation: str, bias: bool = False) -> Tensor:
    gate = nn.linear(w["gate_proj"], x, nx.split(width), bias=bias)
    up = nn.linear(w["up_proj"], x, nx.split(width), bias=bias)
    return nn.linear(w["down_proj"], nn.activation(activation, gate) * up, x.shape[-1], bias=bias)


def windows(cfg: Config) -> list[int | None]:
    """Each layer's window. Every layer slides, unless the config has `layer_types`."""
    kinds = getattr(cfg, "layer_types", None)
    if kinds is None:
        return [cfg.sliding_window] * int(cfg.num_hidden_layers)
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise nx.Error(f"layer_types holds {min(unknown)!r}: only full and sliding attention are supported")
    if "sliding_attention" in kinds and cfg.sliding_window is None:
        raise nx.Error("layer_types holds 'sliding_attention', but sliding_window is unset or switched off")
    return [cfg.sliding_window if kind == "sliding_attention" else None for kind in kinds]
