"""The router of a mixture of experts, which chooses each token's experts and their shares."""

from typing import Literal, TypeAlias, get_args

from nxgraph.errors import Error
from nxgraph.graph.composite import composite
from nxgraph.graph.dtypes import float32
from nxgraph.graph.tensor import Operand, Tensor, tensor
from nxgraph.graph.trace import op
from nxgraph.nn.activations import floats, softmax
from nxgraph.nn.attention import MASKED
from nxgraph.nn.linear import full_precision_linear
from nxgraph.nn.parameters import Parameters
from nxgraph.ops.collectives import replicate
from nxgraph.ops.elementwise import sigmoid, where
from nxgraph.ops.reduction import top_k
from nxgraph.ops.shapes import arange
from nxgraph.util.validation import one_of, real_number, whole_number

Scoring: TypeAlias = Literal["softmax", "sigmoid"]
_LARGEST = -MASKED


@op
def router(w: Parameters, x: Operand, experts: int, *, bias: bool = False) -> Tensor:
    """Compute a router's float32 logits, with a linear layer that is never quantised or rounded."""
    return full_precision_linear(w, replicate(floats(x)), whole_number("experts", experts, 1), bias=bias)


def _in_best_groups(keys: Tensor, groups: int, top_groups: int) -> Tensor:
    """Mask the experts outside the best groups. A group ranks by the sum of its two best experts."""
    grouped = keys.reshape(len(keys), groups, keys.shape[1] // groups)
    _, best = top_k(top_k(grouped, min(2, grouped.shape[2]))[0].sum(-1), top_groups)
    is_kept = (best[..., None] == arange(groups)).any(1)
    return where(is_kept[..., None], grouped, MASKED).reshape(keys.shape)


@composite
def route_op(
    logits: Tensor,
    bias: Tensor | None,
    k: int,
    scoring: Scoring,
    groups: int,
    top_groups: int,
    renormalize: bool,
    eps: float,
    scale: float,
) -> tuple[Tensor, Tensor]:
    scores = softmax(logits) if scoring == "softmax" else sigmoid(logits)
    keys = scores if bias is None else scores + bias
    if top_groups < groups:
        keys = _in_best_groups(keys, groups, top_groups)
    elif bias is None:
        keys = logits  # They have the scores' order, and no ties from rounding.
    _, chosen = top_k(keys, k)
    shares = where(chosen[..., None] == arange(scores.shape[1]), scores[:, None], 0).sum(-1)
    if renormalize:
        shares = shares / (shares.sum(-1, keepdims=True) + eps)
    return shares * scale, chosen


def is_routed(chosen: Tensor, experts: int) -> bool:
    """Whether `chosen` comes straight from `route`, and so is known to be in range."""
    call = chosen.node.operands[0] if chosen.node.op == "get-tuple-element" else None
    return bool(call and call.composite is route_op and call.named["logits"].shape[1] <= experts)


@op
def route(
    logits: Operand,
    k: int,
    *,
    scoring: Scoring = "softmax",
    bias: Operand | None = None,
    groups: int = 1,
    top_groups: int = 1,
    renormalize: bool = True,
    eps: float = 1e-20,
    scale: float = 1,
) -> tuple[Tensor, Tensor]:
    """Choose each token's top `k` experts. Return their float32 shares and their indices, both `[tokens, k]`.

    `bias` is added to the scores for choosing only. The choice is within the `top_groups` best of `groups`.
    The shares are the chosen scores, divided by their sum plus `eps` if `renormalize`, and times `scale`.
    """
    logits = floats(logits)
    if logits.ndim != 2:
        raise Error(f"a router's logits are [tokens, experts], not {logits}")
    experts = logits.shape[1]
    groups = whole_number("groups", groups, 1)
    top_groups = whole_number("top_groups", top_groups, 1, groups)
    if experts % groups:
        raise Error(f"{experts} experts do not divide into {groups} groups")
    candidates = experts // groups * top_groups
    if not isinstance(k, int) or not 1 <= k <= candidates:
        within = f", which are those in {top_groups} of {groups} groups" if top_groups < groups else ""
        raise Error(f"a token cannot choose {k!r} of {candidates} experts{within}")
    if bias is not None and (bias := tensor(bias)).shape != (experts,):
        raise Error(f"a selection bias has one entry for each of the {experts} experts, but this is {bias}")
    return route_op(
        replicate(logits).astype(float32),
        None if bias is None else replicate(bias).astype(float32),
        k,
        one_of("scoring", scoring, get_args(Scoring)),
        groups,
        top_groups,
        bool(renormalize),
        real_number("eps", eps, 0, _LARGEST),
        real_number("scale", scale, -_LARGEST, _LARGEST),
    )
