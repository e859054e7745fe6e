"""Qwen3: Llama with a norm over each head's query and key."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, decoder, qkv, rms_norm, rotary, windows


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, cfg.attention_bias), rotary(cfg, cache)
    q, k = rms_norm(cfg, w["q_norm"], q), rms_norm(cfg, w["k_norm"], k)
    out, cache = cache.attend(rotate(q), rotate(k), v, window=windows(cfg)[n])
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


@nx.architecture("qwen3")
def qwen3(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention)
