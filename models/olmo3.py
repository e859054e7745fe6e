"""OLMo 3: OLMo 2 with windows in some layers, and a rotation for each kind of layer."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, decoder, rotary, windows
from .olmo2 import attend, block


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    window = windows(cfg)[n]
    rotate = rotary(cfg, cache, parameters=cfg.rope_parameters[cfg.layer_types[n]])
    return attend(cfg, w, x, cache, rotate, window)


@nx.architecture("olmo3")
def olmo3(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention, block=block)
