"""Qwen3.5: most layers use the gated delta rule, and the others attention with a gate on its output."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import Attended, Mlp, Names, decoder, gated_mlp, layer_types, require, text_model

# Gives the delta rule's queries, keys, values, output gate, and the logits of beta and of the decay.
Projection: TypeAlias = Callable[[Config, Weights, Tensor], Sequence[Tensor]]


def norm(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    return nn.rms_norm(w, x, cfg.rms_norm_eps, offset=1)


def attention(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache) -> Attended:
    (heads, kv_heads), bias = nx.heads(cfg.num_attention_heads, cfg.num_key_value_heads), cfg.attention_bias
    q, gate = nx.chunk(nn.linear(w["q_proj"], x, (heads, 2 * cfg.head_dim), bias=bias), 2)
    k, v = (nn.linear(w[name], x, (kv_heads, cfg.head_dim), bias=bias) for name in ("k_proj", "v_proj"))
    rotate = nn.rotary(cfg, cache, cfg.head_dim)
    out, cache = cache.attend(rotate(norm(cfg, w["q_norm"], q)), rotate(norm(cfg, w["k_norm"], k)), v)
    out = out * nn.activation("sigmoid", gate)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=bias), cache


def project(cfg: Config, w: Weights, x: Tensor) -> Sequence[Tensor]:
    heads, key_heads = nx.heads(cfg.linear_num_value_heads, cfg.linear_num_key_heads)
    keys, values = (key_heads, cfg.linear_key_head_dim), (heads, cfg.linear_value_head_dim)
    qkv, gate = nn.linear(w["in_proj_qkv"], x, [keys, keys, values]), nn.linear(w["in_proj_z"], x, values)
    return *qkv, gate, nn.linear(w["in_proj_b"], x, heads), nn.linear(w["in_proj_a"], x, heads)


def delta_net(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, project: Projection) -> Attended:
    *qkv, gate, b, a = project(cfg, w, x)
    size = cfg.linear_conv_kernel_dim
    (q, k, v), cache = nn.causal_conv(w["conv1d"], qkv, cache, size=size, activation=cfg.hidden_act)
    rate, shift = (w.tensor(name, [a.shape[1]], dtype=nx.float32) for name in ("A_log", "dt_bias"))
    decay = -nx.exp(rate) * nx.softplus(a + shift)
    out, cache = nn.delta_rule(q, k, v, decay, nn.activation("sigmoid", b), cache)
    out = nn.rms_norm(w["norm"], out, cfg.rms_norm_eps) * nn.silu(gate)
    return nn.linear(w["out_proj"], out.flatten(1), cfg.hidden_size), cache


@nx.architecture("qwen3_5_text")
def qwen3_5_text(
    cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache, mlp: Mlp = gated_mlp, project: Projection = project
) -> nx.Forward:
    require(cfg, attn_output_gate=True)
    if cfg.linear_num_value_heads % cfg.linear_num_key_heads:
        raise nx.Error("linear_num_value_heads must be a multiple of linear_num_key_heads")
    is_linear = [kind != "full_attention" for kind in layer_types(cfg, "full_attention", "linear_attention")]

    def mixer(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
        return delta_net(cfg, w, x, cache, project) if is_linear[n] else attention(cfg, w, x, cache)

    names = Names(attention=["linear_attn" if each else "self_attn" for each in is_linear])
    return decoder(cfg, w, ids, cache, mixer, mlp, norm=norm, names=names)


@nx.architecture("qwen3_5")
def qwen3_5(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return qwen3_5_text(*text_model(cfg, w, cache), ids, cache)
