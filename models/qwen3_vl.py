"""Qwen3-VL's text model. For text, its three rotations share one position, so it is Qwen3."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import text_model
from .qwen3 import qwen3


@nx.architecture("qwen3_vl")
def qwen3_vl(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    cfg, w = text_model(cfg, w, cache)
    cfg.layer_types = cfg.sliding_window = None  # It has no windows, whatever its config says.
    return qwen3(cfg, w, ids, cache)
