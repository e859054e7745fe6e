"""GLM-4.7-Flash: DeepSeek-V3 with a list of which layers have experts."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from . import moe
from .common import decoder, gated_mlp
from .deepseek_v3 import attention


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    return moe.deepseek(cfg, w, x) if cfg.mlp_layer_types[n] == "sparse" else gated_mlp(cfg, w, x, n)


@nx.architecture("glm4_moe_lite")
def glm4_moe_lite(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention, mlp)
