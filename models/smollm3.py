"""SmolLM3: Llama with no rotation in some layers."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, decoder, qkv, rotary, windows


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    q, k, v = qkv(cfg, w, x, cfg.attention_bias)
    if cfg.no_rope_layers[n]:  # Despite the name, a 1 marks a layer that rotates.
        q, k = map(rotary(cfg, cache), (q, k))
    out, cache = cache.attend(q, k, v, window=windows(cfg)[n])
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


@nx.architecture("smollm3")
def smollm3(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    if any(windows(cfg)) and not cfg.use_sliding_window:
        raise nx.Error("layer_types holds 'sliding_attention', but use_sliding_window is false")
    return decoder(cfg, w, ids, cache, attention)
