"""Mixtral: Mistral whose MLP is a mixture of experts."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .llama import llama


def separate_experts(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    """The published checkpoints' layout: three matrices for each expert."""
    count, width = cfg.num_local_experts, nx.split(cfg.intermediate_size)
    shares, chosen = nn.route(nn.linear(w["gate"], x, count), cfg.num_experts_per_tok)
    w1, w2, w3 = ([w["experts"][n][name] for n in range(count)] for name in ("w1", "w2", "w3"))
    gate, up = nn.expert_linear(w1, x, chosen, width), nn.expert_linear(w3, x, chosen, width)
    return nn.expert_linear(
        w2, nn.activation(cfg.hidden_act, gate) * up, chosen, cfg.hidden_size, shares=shares
    )


def stacked_experts(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    """transformers' own layout: two tensors hold all the experts."""
    count, width = cfg.num_local_experts, nx.split(cfg.intermediate_size)
    shares, chosen = nn.route(nn.linear(w["gate"], x, count), cfg.num_experts_per_tok)
    gate, up = (
        nn.expert_linear(w["experts.gate_up_proj"], x, chosen, width, experts=count, part=(n, 2))
        for n in range(2)
    )
    x = nn.activation(cfg.hidden_act, gate) * up
    return nn.expert_linear(w["experts.down_proj"], x, chosen, cfg.hidden_size, experts=count, shares=shares)


def mlp(cfg: Config, layer: Weights, x: Tensor) -> Tensor:
    if "mlp.experts.gate_up_proj" in layer:
        return stacked_experts(cfg, layer["mlp"], x)
    return separate_experts(cfg, layer["block_sparse_moe"], x)


@nx.architecture("mixtral")
def mixtral(cfg: Config, w: Weights, ids: Tensor, cache: nn.Cache) -> nx.Forward:
    return llama(cfg, w, ids, cache, mlp=mlp, windows=[cfg.sliding_window] * cfg.num_hidden_layers)
