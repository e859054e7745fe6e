"""Gemma: Llama with a scaled embedding, and norms that multiply by one plus their weight."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, decoder, qkv, rotary
from .gemma2 import norm


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, cfg.attention_bias), rotary(cfg, cache)
    out, cache = cache.attend(rotate(q), rotate(k), v)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


@nx.architecture("gemma")
def gemma(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    if cfg.use_bidirectional_attention:
        raise nx.Error("use_bidirectional_attention is not supported: nxgraph runs causal models")
    return decoder(cfg, w, ids, cache, attention, norm=norm, embedding_scale=cfg.hidden_size**0.5)
