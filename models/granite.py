"""Granite: Llama with multipliers on the embedding, the attention scores, the residuals and the logits."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import LLAMA, Attended, Attention, Layer, Mlp, Names, decoder, gated_mlp, qkv, rotary


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, cfg.attention_bias), rotary(cfg, cache)
    out, cache = cache.attend(rotate(q), rotate(k), v, scale=cfg.attention_multiplier)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def block(layer: Layer, x: Tensor, cache: nn.Cache) -> Attended:
    out, cache = layer.attention(layer.norm("input_layernorm", x), cache)
    x = x + out * layer.cfg.residual_multiplier
    return x + layer.mlp(layer.norm("post_attention_layernorm", x)) * layer.cfg.residual_multiplier, cache


def head(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.head(w, x, cfg.vocab_size) / float(cfg.logits_scaling)


@nx.architecture("granite")
def granite(
    cfg: Config,
    w: Weights,
    ids: Tensor,
    cache: nn.Cache,
    attention: Attention = attention,
    mlp: Mlp = gated_mlp,
    names: Names = LLAMA,
) -> nx.Forward:
    def scaled(x: Tensor) -> Tensor:
        return x * float(cfg.embedding_multiplier)

    return decoder(cfg, w, ids, cache, attention, mlp, block=block, head=head, names=names, prepare=scaled)
