"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Rotate, qkv, windows
from .llama import llama


def attention(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Rotate, window: int | None
) -> Attended:
    q, k, v = qkv(cfg, w, x, bias=True)
    out, cache = cache.attend(rotate(q), rotate(k), v, window=window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size), cache


@nx.architecture("qwen2")
def qwen2(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return llama(cfg, w, ids, cache, attention, windows=windows(cfg))
