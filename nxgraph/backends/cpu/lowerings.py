"""The lowerings of norms, routing, sampling and the all-reduce."""

from typing import Any

from nxgraph.backends.cpu.calls import TYPES, call_kernel, chain_kernel, has_kernel_for, operand, rounded
from nxgraph.backends.cpu.fused import spinning_all_reduce
from nxgraph.graph.dtypes import DType, float32, int32
from nxgraph.graph.node import Node, Operation, Spec
from nxgraph.graph.recipes import Rank, weight
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.norms import layer_norm_op, rms_norm_op
from nxgraph.nn.routing import route_op
from nxgraph.nn.sampler import choose_op, choose_with_margins

TARGETS = [f"nxgraph_{name}" for name in ("chain", "choose", "all_reduce", "empty")]
NORMS: dict[Operation | None, int] = {rms_norm_op: 1, layer_norm_op: 2}  # numbered as in kernels/kernels.h

_RANK = weight(Rank(), Spec((1,), int32))


def norm_numbers(kind: Operation | None, x: Tensor, eps: float = 0, offset: float = 0) -> list[float]:
    """The numbers that describe a norm, alone or in front of linear layers."""
    return [NORMS.get(kind, 0), float(eps), float(offset), TYPES[x.dtype]]


def _norm(
    kind: Operation, x: Tensor, weight: Tensor | None, bias: Tensor | None = None, **options: float
) -> Tensor | None:
    if not has_kernel_for(x):
        return None
    operands = [operand(x), operand(weight), operand(bias)]
    (y,) = chain_kernel("norm", norm_numbers(kind, x, **options), operands, [Spec(x.shape, float32)])
    return rounded(y, x.dtype)


@rms_norm_op.lowering("cpu")
def _rms_norm(**arguments: Any) -> Tensor | None:
    return _norm(rms_norm_op, **arguments)


@layer_norm_op.lowering("cpu")
def _layer_norm(**arguments: Any) -> Tensor | None:
    return _norm(layer_norm_op, **arguments)


@route_op.lowering("cpu")
def _route(logits: Tensor, bias: Tensor | None, k: int, scoring: str, **options: Any) -> list[Tensor] | None:
    if not has_kernel_for(logits):
        return None
    numbers = [options[name] for name in ("groups", "top_groups", "renormalize", "eps", "scale")]
    results = [Spec((len(logits), k), dtype) for dtype in (float32, int32)]
    return chain_kernel("route", [scoring == "sigmoid", *numbers], [operand(logits), operand(bias)], results)


def _choose(logits: Tensor, mask: Tensor, types: list[DType], **others: Tensor | None) -> tuple[Tensor, ...]:
    operands = [mask, operand(logits), *(operand(others[name]) for name in ("penalty", "params", "noise"))]
    return call_kernel("choose", operands, [(logits.shape[:1], dtype) for dtype in types])


@choose_op.lowering("cpu")
def _choose_tokens(logits: Tensor, **arguments: Any) -> Tensor | None:
    return _choose(logits, types=[int32], **arguments)[0] if has_kernel_for(logits) else None


@choose_with_margins.lowering("cpu")
def _choose_with_margins(logits: Tensor, **arguments: Any) -> tuple[Tensor, ...] | None:
    return _choose(logits, types=[int32, float32], **arguments) if has_kernel_for(logits) else None


@spinning_all_reduce.lowering("cpu")
def _all_reduce(x: Tensor) -> Tensor:
    return call_kernel("all_reduce", [x, Tensor(_RANK)], [x])[0]


def uninitialized(spec: Spec) -> Node:
    """A buffer that XLA owns but nothing has touched, so that it takes no memory until it is written."""
    return Node("custom-call", (), spec, {"target": "nxgraph_empty", "config": "{}", "ffi": True})
