"""LFM2: most layers have a gated short convolution in the place of attention."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Mlp, Names, decoder, layer_types, qkv, rotary

MIXERS = {"full_attention": "self_attn", "conv": "conv"}


def norm(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.rms_norm(w, x, cfg.norm_eps)


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache) -> Attended:
    (q, k, v), rotate = qkv(cfg, w, x, bias=False), rotary(cfg, cache)
    q, k = norm(cfg, w["q_layernorm"], q), norm(cfg, w["k_layernorm"], k)
    out, cache = cache.attend(rotate(q), rotate(k), v)
    return nn.linear(w["out_proj"], out.flatten(1), cfg.hidden_size), cache


def short_conv(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache) -> Attended:
    in_gate, out_gate, x = nn.linear(w["in_proj"], x, [nx.split(cfg.hidden_size)] * 3, bias=cfg.conv_bias)
    x, cache = nn.causal_conv(w["conv"], in_gate * x, cache, size=cfg.conv_L_cache, bias=cfg.conv_bias)
    return nn.linear(w["out_proj"], out_gate * x, cfg.hidden_size, bias=cfg.conv_bias), cache


def mixer(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    return (short_conv if cfg.layer_types[n] == "conv" else attention)(cfg, w, x, cache)


def swiglu(w: Weights, x: Tensor, width: int) -> Tensor:
    gate, up = (nn.linear(w[name], x, nx.split(width)) for name in ("w1", "w3"))
    return nn.linear(w["w2"], nn.silu(gate) * up, x.shape[-1])


def mlp(cfg: Config, w: Weights, x: Tensor, n: int) -> Tensor:
    width = cfg.intermediate_size
    if cfg.block_auto_adjust_ff_dim:
        width = int(2 * width / 3)
        if cfg.block_ffn_dim_multiplier is not None:
            width = int(cfg.block_ffn_dim_multiplier * width)
            width += -width % cfg.block_multiple_of
    return swiglu(w, x, width)


@nx.architecture("lfm2")
def lfm2(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache, mlp: Mlp = mlp) -> nx.Forward:
    names = Names(
        final_norm="model.embedding_norm",
        attention_norm="operator_norm",
        attention=[MIXERS[kind] for kind in layer_types(cfg, *MIXERS)],
        mlp_norm="ffn_norm",
        mlp="feed_forward",
    )
    return decoder(cfg, w, ids, cache, mixer, mlp, norm=norm, names=names)
