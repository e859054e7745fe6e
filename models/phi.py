"""Phi-1, Phi-1.5 and Phi-2. Attention and the MLP run side by side, and part of each head rotates."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Names, biased_head, decoder, head_dim, parallel, qkv, ungated


def norm(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.layer_norm(w, x, cfg.layer_norm_eps)


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, bias=True), nn.rotary(cfg, cache, head_dim(cfg))
    if cfg.qk_layernorm:
        q, k = norm(cfg, w["q_layernorm"], q), norm(cfg, w["k_layernorm"], k)
    out, cache = cache.attend(rotate(q), rotate(k), v)
    return nn.linear(w["dense"], out.flatten(1), cfg.hidden_size, bias=True), cache


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    return ungated(w["fc1"], w["fc2"], x, cfg.intermediate_size, cfg.hidden_act, bias=True)


@nx.architecture("phi")
def phi(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    head, names = biased_head(w["lm_head"]), Names(final_norm="model.final_layernorm")
    return decoder(cfg, w, ids, cache, attention, mlp, block=parallel, norm=norm, head=head, names=names)
