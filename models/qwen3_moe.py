"""Qwen3 with a mixture of experts."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from . import moe
from .common import Attended, decoder, gated, qkv, rms_norm, rotary


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, cfg.attention_bias), rotary(cfg, cache)
    q, k = rms_norm(cfg, w["q_norm"], q), rms_norm(cfg, w["k_norm"], k)
    out, cache = cache.attend(rotate(q), rotate(k), v, window=cfg.sliding_window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def is_sparse(cfg: Config, n: int) -> bool:
    return bool(cfg.num_experts and n not in cfg.mlp_only_layers and (n + 1) % cfg.decoder_sparse_step == 0)


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    if is_sparse(cfg, n):
        return moe.qwen(cfg, w, x, renormalize=cfg.norm_topk_prob)
    return gated(w, x, cfg.intermediate_size, cfg.hidden_act)


@nx.architecture("qwen3_moe")
def qwen3_moe(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention, mlp)
