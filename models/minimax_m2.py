"""MiniMax-M2: queries and keys are normed across all heads, and the router has a selection bias."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from . import moe
from .common import Attended, decoder, head_dim, qkv
from .olmo2 import norm_across_heads


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, bias=False), nn.rotary(cfg, cache, head_dim(cfg))
    q, k = norm_across_heads(cfg, w["q_norm"], q), norm_across_heads(cfg, w["k_norm"], k)
    out, cache = cache.attend(rotate(q), rotate(k), v)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size), cache


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    count, width = cfg.num_local_experts, cfg.intermediate_size
    logits, bias = nn.router(w["gate"], x, count), moe.selection_bias(w, count)
    shares, chosen = nn.route(logits, cfg.num_experts_per_tok, scoring="sigmoid", bias=bias)
    return nn.experts(w["experts"], x, chosen, shares, count, width, activation=cfg.hidden_act)


@nx.architecture("minimax_m2")
def minimax_m2(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w.renamed("mlp", "mlp", "block_sparse_moe"), ids, cache, attention, mlp)
