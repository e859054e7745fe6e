"""Command R7B and Command A. Attention and the MLP run side by side, and only layers with a window rotate."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, decoder, parallel, qkv, rotary, windows


def norm(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.layer_norm(w, x, cfg.layer_norm_eps, bias=False)


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    q, k, v = qkv(cfg, w, x, cfg.attention_bias)
    if window := windows(cfg)[n]:
        q, k = map(rotary(cfg, cache, interleaved=True), (q, k))
    out, cache = cache.attend(q, k, v, window=window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def head(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.head(w, x, cfg.vocab_size) * float(cfg.logit_scale)


@nx.architecture("cohere2")
def cohere2(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention, block=parallel, norm=norm, head=head)
