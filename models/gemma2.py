"""Gemma 2: four norms per layer, soft caps, and windows in some layers."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Attention, Layer, decoder, gated, qkv, rotary, windows


def norm(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.rms_norm(w, x, cfg.rms_norm_eps, offset=1)


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    q, k, v = qkv(cfg, w, x, cfg.attention_bias)
    rotate, scale, cap = rotary(cfg, cache), cfg.query_pre_attn_scalar**-0.5, cfg.attn_logit_softcapping
    out, cache = cache.attend(rotate(q), rotate(k), v, scale=scale, softcap=cap, window=windows(cfg)[n])
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    return gated(w, x, cfg.intermediate_size, cfg.hidden_activation)


def block(layer: Layer, x: Tensor, cache: nn.Cache) -> Attended:
    out, cache = layer.attention(layer.norm("input_layernorm", x), cache)
    x = x + layer.norm("post_attention_layernorm", out)
    out = layer.mlp(layer.norm("pre_feedforward_layernorm", x))
    return x + layer.norm("post_feedforward_layernorm", out), cache


def head(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.head(w, x, cfg.vocab_size, cap=cfg.final_logit_softcapping)


@nx.architecture("gemma2")
def gemma2(
    cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache, attention: Attention = attention
) -> nx.Forward:
    if cfg.use_bidirectional_attention:
        raise nx.Error("use_bidirectional_attention is not supported: nxgraph runs causal models")
    scale = cfg.hidden_size**0.5
    return decoder(
        cfg, w, ids, cache, attention, mlp, block=block, norm=norm, head=head, embedding_scale=scale
    )
