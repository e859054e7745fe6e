"""Qwen3.5 with a mixture of experts in every layer."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from . import moe
from .common import text_model
from .qwen3_5 import qwen3_5_text


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    return moe.qwen(cfg, w, x, renormalize=True, shared=cfg.shared_expert_intermediate_size)


@nx.architecture("qwen3_5_moe_text")
def qwen3_5_moe_text(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return qwen3_5_text(cfg, w, ids, cache, mlp)


@nx.architecture("qwen3_5_moe")
def qwen3_5_moe(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return qwen3_5_moe_text(*text_model(cfg, w, cache), ids, cache)
