"""Mixtral: Mistral whose MLP is a mixture of experts."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, decoder, qkv, rotary


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, bias=False), rotary(cfg, cache)
    out, cache = cache.attend(rotate(q), rotate(k), v, window=cfg.sliding_window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size), cache


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    count = cfg.num_local_experts
    shares, chosen = nn.route(nn.router(w["gate"], x, count), cfg.num_experts_per_tok)
    return nn.experts(
        w["experts"], x, chosen, shares, count, cfg.intermediate_size, activation=cfg.hidden_act
    )


@nx.architecture("mixtral")
def mixtral(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w.renamed("mlp", "mlp", "block_sparse_moe"), ids, cache, attention, mlp)
