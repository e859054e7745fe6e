"""Mistral and Ministral: Llama with a sliding window, in all layers or in some."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, decoder, qkv, rotary, windows


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, bias=False), rotary(cfg, cache)
    out, cache = cache.attend(rotate(q), rotate(k), v, window=windows(cfg)[n])
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size), cache


@nx.architecture("mistral", "ministral")
def mistral(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention)
