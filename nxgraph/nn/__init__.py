"""The layers that models are made of. All are pure functions."""

from typing import TYPE_CHECKING

from nxgraph.graph.advice import module_getattr as _module_getattr
from nxgraph.nn.activations import activation, gelu, log_softmax, relu, silu, soft_cap, softmax
from nxgraph.nn.attention import alibi_slopes, attention
from nxgraph.nn.cache import Cache
from nxgraph.nn.experts import expert_linear, experts
from nxgraph.nn.linear import embedding, head, linear
from nxgraph.nn.norms import group_rms_norm, layer_norm, rms_norm
from nxgraph.nn.per_head import per_head_linear
from nxgraph.nn.recurrent import causal_conv, delta_rule, ssm
from nxgraph.nn.rotary import rotary, rotary_angles, rotate
from nxgraph.nn.routing import route, router
from nxgraph.ops.shapes import one_hot
from nxgraph.ops.special import logsumexp, softplus

if not TYPE_CHECKING:  # Type checkers must still flag a misspelt name.
    __getattr__ = _module_getattr(__name__, "nn")

__all__ = [
    "Cache",
    "activation",
    "alibi_slopes",
    "attention",
    "causal_conv",
    "delta_rule",
    "embedding",
    "expert_linear",
    "experts",
    "gelu",
    "group_rms_norm",
    "head",
    "layer_norm",
    "linear",
    "log_softmax",
    "logsumexp",
    "one_hot",
    "per_head_linear",
    "relu",
    "rms_norm",
    "rotary",
    "rotary_angles",
    "rotate",
    "route",
    "router",
    "silu",
    "soft_cap",
    "softmax",
    "softplus",
    "ssm",
]
