"""LFM2: most layers have a gated short convolution in the place of attention."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Rotate, head_dim, qkv, rotary


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, rotate: Rotate) -> Attended:
    q, k, v = qkv(cfg, w, x, bias=False)
    q, k = nn.rms_norm(w["q_layernorm"], q, cfg.norm_eps), nn.rms_norm(w["k_layernorm"], k, cfg.norm_eps)
    out, cache = cache.attend(rotate(q), rotate(k), v)
    return nn.linear(w["out_proj"], out.flatten(1), cfg.hidden_size), cache


def short_conv(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache) -> Attended:
    in_gate, out_gate, x = nn.linear(w["in_proj"], x, [nx.split(cfg.hidden_size)] * 3, bias=cfg.conv_bias)
    x, cache = nn.causal_conv(w["conv"], in_gate * x, cache, size=cfg.conv_L_cache, bias=cfg.conv_bias)
    return nn.linear(w["out_proj"], out_gate * x, cfg.hidden_size, bias=cfg.conv_bias), cache


def mlp_width(cfg: Config) -> int:
    if not cfg.block_auto_adjust_ff_dim:
        return int(cfg.intermediate_size)
    width = int(2 * cfg.intermediate_size / 3)
    if cfg.block_ffn_dim_multiplier is None:
        return width
    width = int(cfg.block_ffn_dim_multiplier * width)
    return int(width + -width % cfg.block_multiple_of)


def mlp(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    gate, up = (nn.linear(w[name], x, nx.split(mlp_width(cfg))) for name in ("w1", "w3"))
    return nn.linear(w["w2"], nn.silu(gate) * up, x.shape[-1])


@nx.architecture("lfm2")
def lfm2(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    if unknown := set(cfg.layer_types) - {"full_attention", "conv"}:
        raise nx.Error(f"layer_types holds {min(unknown)!r}: only full_attention and conv are supported")
    table, head = w.tied("model.embed_tokens", "lm_head", cfg.tie_word_embeddings)
    x = nn.embedding(table, ids, nx.split(cfg.vocab_size), cfg.hidden_size)
    rotate = rotary(cfg, cache, head_dim(cfg))
    for n, kind in enumerate(cfg.layer_types):
        layer = w["model.layers"][n]
        normed = nn.rms_norm(layer["operator_norm"], x, cfg.norm_eps)
        if kind == "conv":
            out, cache = short_conv(cfg, layer["conv"], normed, cache)
        else:
            out, cache = attention(cfg, layer["self_attn"], normed, cache, rotate)
        x = x + out
        x = x + mlp(cfg, layer["feed_forward"], nn.rms_norm(layer["ffn_norm"], x, cfg.norm_eps))
        nx.tap(layer.path, x)
    x = nn.rms_norm(w["model.embedding_norm"], x, cfg.norm_eps)
    return x, lambda x: nn.head(head, x, cfg.vocab_size), cache
