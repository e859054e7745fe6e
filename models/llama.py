"""Llama."""

from collections.abc import Callable, Sequence

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Rotate, decoder, gated, head_dim, qkv, rotary


def attention(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Rotate, window: int | None
) -> Attended:
    bias = getattr(cfg, "attention_bias", False)
    q, k, v = qkv(cfg, w, x, bias)
    out, cache = cache.attend(rotate(q), rotate(k), v, window=window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=bias), cache


def mlp(cfg: Config, layer: Weights, x: Tensor) -> Tensor:
    return gated(layer["mlp"], x, cfg.intermediate_size, cfg.hidden_act, getattr(cfg, "mlp_bias", False))


@nx.architecture("llama")
def llama(
    cfg: Config,
    w: Weights,
    ids: Tensor,
    cache: nn.Cache,
    attention: Callable[[Config, Weights, Tensor, nn.Cache, Rotate, int | None], Attended] = attention,
    mlp: Callable[[Config, Weights, Tensor], Tensor] = mlp,
    windows: Sequence[int | None] | None = None,
    rotary: Callable[[Config, nn.Cache, int], Rotate] = rotary,
) -> nx.Forward:
    """Run Llama. A variant whose layers are all alike passes its own `attention`, `mlp` or `rotary`."""
    rotate, layers = rotary(cfg, cache, head_dim(cfg)), w["model.layers"]

    def attend(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
        return attention(cfg, w, x, cache, rotate, windows[n] if windows else None)

    return decoder(cfg, w, ids, cache, attend, lambda cfg, _, x, n: mlp(cfg, layers[n], x))
