"""Mistral: Llama with a sliding window."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .llama import llama


def windows(cfg: Config) -> list[int | None]:
    """Each layer's window. Every layer slides, unless the config has `layer_types`."""
    kinds = getattr(cfg, "layer_types", None)
    if kinds is None:
        return [cfg.sliding_window] * int(cfg.num_hidden_layers)
    if unknown := set(kinds) - {"full_attention", "sliding_attention"}:
        raise nx.Error(f"layer_types holds {min(unknown)!r}: only full and sliding attention are supported")
    if "sliding_attention" in kinds and cfg.sliding_window is None:
        raise nx.Error("layer_types holds 'sliding_attention', but sliding_window is unset or switched off")
    return [cfg.sliding_window if kind == "sliding_attention" else None for kind in kinds]


@nx.architecture("mistral")
def mistral(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return llama(cfg, w, ids, cache, windows=windows(cfg))
