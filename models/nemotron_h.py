"""Nemotron-H: each layer is Mamba2, attention with no rotation, an MLP or a mixture of experts."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from . import moe
from .common import Attended, Names, qkv, require
from .mamba2 import Mamba, mixers

NAMES = Names("model.embeddings", "model.layers", "model.norm_f", attention_norm="norm", attention="mixer")


def mlp(cfg: Config, w: Weights, x: Tensor, width: int) -> Tensor:
    wide = nn.linear(w["up_proj"], x, nx.split(width), bias=cfg.mlp_bias)
    return nn.linear(w["down_proj"], nn.activation(cfg.mlp_hidden_act, wide), x.shape[-1], bias=cfg.mlp_bias)


def mixture(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    """The experts have no gate, and may work on a narrower copy of their input."""
    (shares, chosen), narrow = moe.deepseek_route(cfg, w["gate"], x), cfg.moe_latent_size
    y = nn.linear(w["fc1_latent_proj"], x, narrow, bias=cfg.mlp_bias) if narrow else x
    count, width = cfg.n_routed_experts, cfg.moe_intermediate_size
    y = nn.experts(w["experts"], y, chosen, shares, count, width, activation=cfg.mlp_hidden_act, gated=False)
    y = nn.linear(w["fc2_latent_proj"], y, cfg.hidden_size, bias=cfg.mlp_bias) if narrow else y
    return y + mlp(cfg, w["shared_experts"], x, cfg.moe_shared_expert_intermediate_size)


def mixer(cfg: Config, w: Weights, x: Tensor, cache: nn.Cache, n: int) -> Attended:
    match cfg.layers_block_type[n]:
        case "mlp":
            return mlp(cfg, w, x, cfg.intermediate_size), cache
        case "moe":
            return mixture(cfg, w, x), cache
        case "full_attention":
            out, cache = cache.attend(*qkv(cfg, w, x, bias=False))
            return nn.linear(w["o_proj"], out.flatten(1), cfg.hidden_size), cache
    sizes = (cfg.mamba_num_heads, cfg.mamba_head_dim, cfg.n_groups, cfg.ssm_state_size, cfg.conv_kernel)
    switches = (cfg.use_bias, cfg.use_conv_bias, cfg.mamba_hidden_act)
    return Mamba(*sizes, *switches, cfg.layer_norm_epsilon, cfg.time_step_limit)(w, x, cache)


@nx.architecture("nemotron_h")
def nemotron_h(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    require(cfg, sliding_window=None, attention_bias=False)
    if not cfg.use_bias:  # Only that switch gives the projections biases.
        require(cfg, mamba_proj_bias=False)
    return mixers(cfg, w.renamed("model", "backbone"), ids, cache, mixer, NAMES)
