"""DeepSeek-V3: latent attention, and a mixture of experts after the first few layers."""

import math

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from . import moe
from .common import Attended, decoder, gated_mlp, rotary
from .mla import mla


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    rotate = rotary(cfg, cache, cfg.qk_rope_head_dim, interleaved=bool(cfg.rope_interleave))
    rope, mscale = cfg.rope_parameters, 1.0
    if rope.get("rope_type", "default") != "default" and rope.get("mscale_all_dim"):
        if not rope.get("factor"):
            raise nx.Error("rope_parameters has mscale_all_dim, which needs a factor")
        mscale += 0.1 * rope["mscale_all_dim"] * math.log(max(rope["factor"], 1))
    return mla(cfg, w, x, cache, rotate, gain=mscale**2)


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    return gated_mlp(cfg, w, x, n) if n < cfg.first_k_dense_replace else moe.deepseek(cfg, w, x)


@nx.architecture("deepseek_v3")
def deepseek_v3(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention, mlp)
