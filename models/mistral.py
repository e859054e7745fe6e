"""Mistral: Llama with a sliding window."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import windows
from .llama import llama


@nx.architecture("mistral")
def mistral(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return llama(cfg, w, ids, cache, windows=windows(cfg))
