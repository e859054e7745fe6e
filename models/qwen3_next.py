"""Qwen3-Next: Qwen3.5's layers with experts, and the delta rule's projections fused for each key head."""

from collections.abc import Sequence

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from . import moe
from .common import gated_mlp
from .qwen3_5 import qwen3_5_text
from .qwen3_moe import is_sparse


def project(cfg: Config, w: Weights, x: Tensor) -> Sequence[Tensor]:
    key_heads, heads, size = (
        nx.split(cfg.linear_num_key_heads),
        cfg.linear_num_value_heads,
        cfg.linear_key_head_dim,
    )
    group = heads // cfg.linear_num_key_heads
    fused = nn.linear(w["in_proj_qkvz"], x, (key_heads, 2 * size + 2 * group * cfg.linear_value_head_dim))
    v, gate = (part.reshape(len(x), heads, -1) for part in nx.chunk(fused[..., 2 * size :], 2))
    b, a = (part.flatten(1) for part in nx.chunk(nn.linear(w["in_proj_ba"], x, (key_heads, 2 * group)), 2))
    return fused[..., :size], fused[..., size : 2 * size], v, gate, b, a


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    if not is_sparse(cfg, n):
        return gated_mlp(cfg, w, x, n)
    return moe.qwen(cfg, w, x, renormalize=cfg.norm_topk_prob, shared=cfg.shared_expert_intermediate_size)


@nx.architecture("qwen3_next")
def qwen3_next(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return qwen3_5_text(cfg, w, ids, cache, mlp, project)
