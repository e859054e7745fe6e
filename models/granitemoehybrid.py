"""Granite 4: Granite with Mamba2 in some layers, and an MLP that experts may run beside."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from . import moe
from .common import Attended, Names, layer_types, qkv, rotary
from .granite import granite
from .mamba2 import Mamba


def mixer(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    if cfg.layer_types[n] == "linear_attention":
        sizes = (cfg.mamba_n_heads, cfg.mamba_d_head, cfg.mamba_n_groups, cfg.mamba_d_state, cfg.mamba_d_conv)
        switches = (cfg.mamba_proj_bias, cfg.mamba_conv_bias, cfg.hidden_act)
        return Mamba(*sizes, *switches, cfg.rms_norm_eps, cfg.time_step_limit)(w, x, cache)
    q, k, v = qkv(cfg, w, x, cfg.attention_bias)
    if cfg.position_embedding_type == "rope":
        q, k = map(rotary(cfg, cache), (q, k))
    out, cache = cache.attend(q, k, v, scale=cfg.attention_multiplier)
    return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size, bias=cfg.attention_bias), cache


def mlp(cfg: Config, layer: Weights, x: Tensor, n: int) -> Tensor:
    w = layer["shared_mlp"]
    gate, up = nn.linear(w["input_linear"], x, [nx.split(cfg.shared_intermediate_size)] * 2)
    y = nx.tap(w.module, nn.linear(w["output_linear"], nn.activation(cfg.hidden_act, gate) * up, x.shape[-1]))
    if not cfg.num_local_experts:
        return y
    return y + nx.tap(layer["block_sparse_moe"].module, moe.granite(cfg, layer["block_sparse_moe"], x))


@nx.architecture("granitemoehybrid")
def granitemoehybrid(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    if not cfg.shared_intermediate_size:
        raise nx.Error("shared_intermediate_size must be positive")
    kinds = layer_types(cfg, "full_attention", "linear_attention")
    names = Names(attention=["self_attn" if kind == "full_attention" else "mamba" for kind in kinds], mlp="")
    return granite(cfg, w, ids, cache, mixer, mlp, names)
