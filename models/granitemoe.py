"""Granite with a mixture of experts."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from . import moe
from .common import Names
from .granite import granite


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    return moe.granite(cfg, w, x)


@nx.architecture("granitemoe")
def granitemoe(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return granite(cfg, w, ids, cache, mlp=mlp, names=Names(mlp="block_sparse_moe"))
