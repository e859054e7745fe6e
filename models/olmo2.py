"""OLMo 2. Norms follow each half of a layer, and queries and keys are normed across all heads."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Layer, Rotate, decoder, qkv, rms_norm, rotary


def norm_across_heads(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return rms_norm(cfg, w, x.flatten(1)).reshape(x.shape)


def attend(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Rotate, window: int | None
) -> Attended:
    q, k, v = qkv(cfg, w, x, cfg.attention_bias)
    q, k = norm_across_heads(cfg, w["q_norm"], q), norm_across_heads(cfg, w["k_norm"], k)
    out, cache = cache.attend(rotate(q), rotate(k), v, window=window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    return attend(cfg, w, x, cache, rotary(cfg, cache), None)


def block(layer: Layer, x: Tensor, cache: nn.Cache) -> Attended:
    out, cache = layer.attention(x, cache)
    x = x + layer.norm("post_attention_layernorm", out)
    return x + layer.norm("post_feedforward_layernorm", layer.mlp(x)), cache


@nx.architecture("olmo2")
def olmo2(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention, block=block)
