"""Qwen3: Llama with a norm over each head's query and key."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Rotate, qkv, windows
from .llama import llama


def attention(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Rotate, window: int | None
) -> Attended:
    q, k, v = qkv(cfg, w, x, cfg.attention_bias)
    q, k = nn.rms_norm(w["q_norm"], q, cfg.rms_norm_eps), nn.rms_norm(w["k_norm"], k, cfg.rms_norm_eps)
    out, cache = cache.attend(rotate(q), rotate(k), v, window=window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


@nx.architecture("qwen3")
def qwen3(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return llama(cfg, w, ids, cache, attention, windows=windows(cfg))
