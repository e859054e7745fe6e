"""Mixtral: Mistral whose MLP is a mixture of experts."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import decoder
from .mistral import attention


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    count = cfg.num_local_experts
    shares, chosen = nn.route(nn.router(w["gate"], x, count), cfg.num_experts_per_tok)
    return nn.experts(
        w["experts"], x, chosen, shares, count, cfg.intermediate_size, activation=cfg.hidden_act
    )


@nx.architecture("mixtral")
def mixtral(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w.renamed("mlp", "mlp", "block_sparse_moe"), ids, cache, attention, mlp)
