"""Llama, and the decoder loop that its variants share."""

from collections.abc import Callable, Sequence

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Attention, Mlp, Rotate, gated, head_dim, qkv, rotary


def attention(
    cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Rotate, window: int | None
) -> Attended:
    bias = getattr(cfg, "attention_bias", False)
    q, k, v = qkv(cfg, w, x, bias)
    out, cache = cache.attend(rotate(q), rotate(k), v, window=window)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=bias), cache


def mlp(cfg: Config, layer: Weights, x: Tensor) -> Tensor:
    return gated(layer["mlp"], x, cfg.intermediate_size, cfg.hidden_act, getattr(cfg, "mlp_bias", False))


@nx.architecture("llama")
def llama(
    cfg: Config,
    w: Weights,
    ids: Tensor,
    cache: nn.Cache,
    attention: Attention = attention,
    mlp: Mlp = mlp,
    windows: Sequence[int | None] | None = None,
    rotary: Callable[[Config, nn.Cache, int], Rotate] = rotary,
) -> nx.Forward:
    """Run Llama. A variant passes its own `attention`, `mlp` or `rotary`, and each layer's window."""
    table, head = w.tied("model.embed_tokens", "lm_head", cfg.tie_word_embeddings)
    x = nn.embedding(table, ids, nx.split(cfg.vocab_size), cfg.hidden_size)
    rotate = rotary(cfg, cache, head_dim(cfg))
    for n, window in enumerate(windows or [None] * cfg.num_hidden_layers):
        layer = w["model.layers"][n]
        normed = nn.rms_norm(layer["input_layernorm"], x, cfg.rms_norm_eps)
        out, cache = attention(cfg, layer["self_attn"], normed, cache, rotate, window)
        x = x + out
        x = x + mlp(cfg, layer, nn.rms_norm(layer["post_attention_layernorm"], x, cfg.rms_norm_eps))
        nx.tap(layer.path, x)
    x = nn.rms_norm(w["model.norm"], x, cfg.rms_norm_eps)
    return x, lambda x: nn.head(head, x, cfg.vocab_size), cache
