"""Ministral 3: Mistral with queries that grow with their position. Also the `mistral3` wrapper."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, decoder, qkv, rotary, text_model
from .mistral import mistral


def query_scale(cfg: Config, positions: Tensor) -> Tensor:
    beta, period = (
        cfg.rope_parameters.get(name) for name in ("llama_4_scaling_beta", "original_max_position_embeddings")
    )
    if not isinstance(beta, int | float) or not isinstance(period, int) or period < 1:
        raise nx.Error("rope_parameters needs llama_4_scaling_beta and original_max_position_embeddings")
    return 1 + beta * nx.log(1.0 + positions // period)


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, bias=False), rotary(cfg, cache)
    q = q * query_scale(cfg, cache.positions).astype(q.dtype)[:, None, None]
    out, cache = cache.attend(rotate(q), rotate(k), v, window=cfg.sliding_window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size), cache


@nx.architecture("ministral3")
def ministral3(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return decoder(cfg, w, ids, cache, attention)


@nx.architecture("mistral3")
def mistral3(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    families, kind = (
        {"mistral": mistral, "ministral": mistral, "ministral3": ministral3},
        cfg.text_config.model_type,
    )
    if kind not in families:
        raise nx.Error(f"text_config has the model_type {kind!r}: choose from {', '.join(families)}")
    return families[kind](*text_model(cfg, w, cache, nested=True), ids, cache)
