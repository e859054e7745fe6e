"""Gemma 2: four norms per layer, soft caps, and windows in some layers."""

from collections.abc import Sequence

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Attention, Rotate, gated, qkv, rotary, windows


def norm(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.rms_norm(w, x, cfg.rms_norm_eps, offset=1)


def attention(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Rotate, window: int | None
) -> Attended:
    q, k, v = qkv(cfg, w, x, cfg.attention_bias)
    scale, cap = cfg.query_pre_attn_scalar**-0.5, cfg.attn_logit_softcapping
    out, cache = cache.attend(rotate(q), rotate(k), v, scale=scale, softcap=cap, window=window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def decoder(
    cfg: Config,
    w: Weights,
    x: Tensor,
    cache: nn.Cache,
    attention: Attention,
    rotations: Sequence[Rotate],
    module: str = "model",
) -> tuple[Tensor, nn.Cache]:
    """Run from the embeddings to the last norm. Taps are named under `module`, as in transformers."""
    if cfg.use_bidirectional_attention:
        raise nx.Error("use_bidirectional_attention is not supported: nxgraph runs causal models")
    x = x * cfg.hidden_size**0.5
    for n, (rotate, window) in enumerate(zip(rotations, windows(cfg), strict=True)):
        layer = w["layers"][n]
        normed = norm(cfg, layer["input_layernorm"], x)
        out, cache = attention(cfg, layer["self_attn"], normed, cache, rotate, window)
        x = x + norm(cfg, layer["post_attention_layernorm"], out)
        normed = norm(cfg, layer["pre_feedforward_layernorm"], x)
        out = gated(layer["mlp"], normed, cfg.intermediate_size, cfg.hidden_activation)
        x = nx.tap(f"{module}.layers.{n}", x + norm(cfg, layer["post_feedforward_layernorm"], out))
    return norm(cfg, w["norm"], x), cache


@nx.architecture("gemma2")
def gemma2(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    table, head = w.tied("model.embed_tokens", "lm_head", cfg.tie_word_embeddings)
    x = nn.embedding(table, ids, nx.split(cfg.vocab_size), cfg.hidden_size)
    rotations = [rotary(cfg, cache, cfg.head_dim)] * cfg.num_hidden_layers
    x, cache = decoder(cfg, w["model"], x, cache, attention, rotations)
    return x, lambda x: nn.head(head, x, cfg.vocab_size, cap=cfg.final_logit_softcapping), cache
