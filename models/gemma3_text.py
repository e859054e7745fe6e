"""Gemma 3: Gemma 2 with normed queries and keys, and a rotation for each kind of layer."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, qkv, rotary, text_model, windows
from .gemma2 import gemma2, norm


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    window = windows(cfg)[n]
    rotate = rotary(cfg, cache, parameters=cfg.rope_parameters.get(cfg.layer_types[n]))
    q, k, v = qkv(cfg, w, x, cfg.attention_bias)
    q, k = rotate(norm(cfg, w["q_norm"], q)), rotate(norm(cfg, w["k_norm"], k))
    out, cache = cache.attend(q, k, v, scale=cfg.query_pre_attn_scalar**-0.5, window=window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


@nx.architecture("gemma3_text")
def gemma3_text(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    if cfg.attn_logit_softcapping is not None:
        raise nx.Error("attn_logit_softcapping is not supported in Gemma 3, where transformers ignores it")
    return gemma2(cfg, w, ids, cache, attention)


@nx.architecture("gemma3")
def gemma3(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    if cfg.text_config.final_logit_softcapping is not None:
        raise nx.Error("final_logit_softcapping is not supported in gemma3, where transformers ignores it")
    return gemma3_text(*text_model(cfg, w, cache, nested=True), ids, cache)
