"""Kimi Linear: a delta rule that decays each channel at its own rate, and MLA with no rotation."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, decoder, layer_types, require
from .glm4_moe_lite import mlp
from .mla import mla


def delta_attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache) -> Attended:
    heads, width = shape = nx.split(cfg.linear_num_heads), cfg.linear_head_dim
    qkv, size = [nn.linear(w[f"{name}_proj"], x, shape) for name in "qkv"], cfg.linear_conv_kernel_dim
    # transformers' own layout joins the convolutions, and nests the decay's weights.
    if "conv1d.weight" in w:
        qkv, cache = nn.causal_conv(w["conv1d"], qkv, cache, size=size, activation=cfg.hidden_act)
    else:
        for n, name in enumerate(("q_conv1d", "k_conv1d", "v_conv1d")):
            qkv[n], cache = nn.causal_conv(w[name], qkv[n], cache, size=size, activation=cfg.hidden_act)
    forget = w["forget_gate"] if "forget_gate.A_log" in w else w
    rate = forget.tensor("A_log", [1, 1, heads, 1], dtype=nx.float32)[0]
    shift = forget.tensor("dt_bias", [cfg.linear_num_heads * width], dtype=nx.float32).reshape(-1, width)
    a = nn.linear(forget["f_b_proj"], nn.linear(forget["f_a_proj"], x, width), shape)
    beta = nn.activation("sigmoid", nn.linear(w["b_proj"], x, heads))
    q, k, v = qkv
    out, cache = nn.delta_rule(q, k, v, -nx.exp(rate) * nx.softplus(a + shift), beta, cache)
    gate = nn.linear(w["g_b_proj"], nn.linear(w["g_a_proj"], x, width), shape)
    out = nn.rms_norm(w["o_norm"], out, cfg.rms_norm_eps) * nn.activation("sigmoid", gate)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size), cache


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    is_full = layer_types(cfg, "full_attention", "linear_attention")[n] == "full_attention"
    return mla(cfg, w, x, cache) if is_full else delta_attention(cfg, w, x, cache)


@nx.architecture("kimi_linear")
def kimi_linear(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    require(cfg, mla_use_nope=True, moe_router_activation_func="sigmoid")
    return decoder(cfg, w.renamed("mlp", "mlp", "block_sparse_moe"), ids, cache, attention, mlp)
