"""LFM2 with a mixture of experts after its first layers."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from . import moe
from .lfm2 import lfm2, swiglu


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    if n < cfg.num_dense_layers:
        return swiglu(w, x, cfg.intermediate_size)
    shares, chosen = nn.route(
        nn.router(w["gate"], x, cfg.num_experts),
        cfg.num_experts_per_tok,
        scoring="sigmoid",
        bias=moe.selection_bias(w, cfg.num_experts, "expert_bias") if cfg.use_expert_bias else None,
        renormalize=cfg.norm_topk_prob,
        eps=1e-6,
        scale=cfg.routed_scaling_factor,
    )
    return nn.experts(w["experts"], x, chosen, shares, cfg.num_experts, cfg.moe_intermediate_size)


@nx.architecture("lfm2_moe")
def lfm2_moe(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    if cfg.layer_types is None:
        raise nx.Error("the config lacks layer_types, which says where the convolutions are")
    return lfm2(cfg, w, ids, cache, mlp)
