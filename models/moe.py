"""The mixture-of-experts MLPs that several families share."""

import nxgraph as nx
from nxgraph import Config, Tensor, Weights, nn

from .common import gated, require


def selection_bias(w: Weights, count: int, name: str = "e_score_correction_bias") -> Tensor:
    return w.tensor(name, [count], init="zeros", dtype=nx.float32)


def deepseek_route(cfg: Config, w: Weights, x: Tensor) -> tuple[Tensor, Tensor]:
    """DeepSeek-V3's router `w`: sigmoid scores, and a biased choice within the best groups."""
    require(cfg, scoring_func="sigmoid", topk_method="noaux_tc")
    if not (cfg.n_group and cfg.topk_group):
        raise nx.Error("n_group and topk_group must be set: use 1 for experts with no groups")
    return nn.route(
        nn.router(w, x, cfg.num_local_experts),
        cfg.num_experts_per_tok,
        scoring="sigmoid",
        bias=selection_bias(w, cfg.num_local_experts),
        groups=cfg.n_group,
        top_groups=cfg.topk_group,
        renormalize=cfg.norm_topk_prob,
        scale=cfg.routed_scaling_factor,
    )


def deepseek(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    """DeepSeek-V3's mixture, with shared experts that every token uses."""
    shares, chosen = deepseek_route(cfg, w["gate"], x)
    count, width = cfg.num_local_experts, cfg.moe_intermediate_size
    y = nn.experts(w["experts"], x, chosen, shares, count, width, activation=cfg.hidden_act)
    if not cfg.n_shared_experts:
        w.ignore("shared_experts")  # transformers saves empty matrices.
        return y
    return y + gated(w["shared_experts"], x, width * cfg.n_shared_experts, cfg.hidden_act)


def qwen(cfg: Config, w: Weights, x: Tensor, *, renormalize: bool, shared: int = 0) -> Tensor:
    """Qwen's mixture, with softmax scores. `shared` is the width of a shared expert that has a gate."""
    count, width = cfg.num_experts, cfg.moe_intermediate_size
    shares, chosen = nn.route(
        nn.router(w["gate"], x, count), cfg.num_experts_per_tok, renormalize=renormalize
    )
    y = nn.experts(w["experts"], x, chosen, shares, count, width, activation=cfg.hidden_act)
    if not shared:
        return y
    share = nn.activation("sigmoid", nn.linear(w["shared_expert_gate"], x, 1))
    gate, up = (nn.linear(w["shared_expert"][name], x, nx.split(shared)) for name in ("gate_proj", "up_proj"))
    # With the share before the last product, both kinds of expert need only one all-reduce.
    hidden = nn.activation(cfg.hidden_act, gate) * up * share
    return y + nn.linear(w["shared_expert.down_proj"], hidden, x.shape[-1])


def granite(cfg: Config, w: Weights, x: Tensor) -> Tensor:
    """Granite's `block_sparse_moe`, whose published tensors have other names than transformers' own."""
    router, experts = (w["router.layer"], w) if "input_linear.weight" in w else (w["router"], w["experts"])
    count = cfg.num_local_experts
    shares, chosen = nn.route(nn.router(router, x, count), cfg.num_experts_per_tok)
    return nn.experts(experts, x, chosen, shares, count, cfg.intermediate_size, activation=cfg.hidden_act)
