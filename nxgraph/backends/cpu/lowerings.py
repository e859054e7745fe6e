"""The lowerings that call the built-in kernels."""

from typing import Any

from nxgraph.backends.cpu.calls import call_kernel, has_kernel_for, operand
from nxgraph.backends.cpu.fused import Call, fused_linear, spinning_all_reduce
from nxgraph.backends.cpu.packing import packed
from nxgraph.graph.custom_call import custom_call
from nxgraph.graph.dtypes import DType, float32, int32
from nxgraph.graph.node import Node, Operation, Spec
from nxgraph.graph.recipes import Rank, weight
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.linear import embedding_op
from nxgraph.nn.norms import layer_norm_op, rms_norm_op
from nxgraph.nn.sampler import choose_op
from nxgraph.quant.floats import FLOATS
from nxgraph.quant.format import Format
from nxgraph.quant.int8 import INT8

FORMATS = (FLOATS, INT8)  # the weight formats that the kernels read
TARGETS = [f"nxgraph_{name}" for name in ("linear", "embedding", "norm", "choose", "all_reduce", "empty")]

# These are numbered as in kernels/kernels.h.
NORMS: dict[Operation | None, int] = {rms_norm_op: 1, layer_norm_op: 2}
ACTIVATIONS = {"relu": 1, "silu": 2, "gelu": 3, "gelu_new": 4, "gelu_fast": 4, "quick_gelu": 5}

_RANK = weight(Rank(), Spec((1,), int32))


def _packed(x: Tensor | None) -> Tensor:
    return operand(None) if x is None else Tensor(packed(x.node))


def _norm_arguments(
    kind: Operation | None,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 0,
    offset: float = 0,
) -> tuple[list[Tensor], dict[str, float]]:
    """The operands and attributes of a norm, alone or in front of linear layers."""
    attributes = {"norm": NORMS.get(kind, 0), "eps": float(eps), "offset": float(offset)}
    return [operand(x), operand(weight), operand(bias)], attributes


def _norm(kind: Operation, x: Tensor, **arguments: Any) -> Tensor | None:
    if not has_kernel_for(x):
        return None
    operands, attributes = _norm_arguments(kind, x, **arguments)
    return operand(call_kernel("norm", operands, [operands[0]], attributes)[0], x.dtype)


@rms_norm_op.lowering("cpu")
def _rms_norm(**arguments: Any) -> Tensor | None:
    return _norm(rms_norm_op, **arguments)


@layer_norm_op.lowering("cpu")
def _layer_norm(**arguments: Any) -> Tensor | None:
    return _norm(layer_norm_op, **arguments)


@fused_linear.lowering("cpu")
def _linear(
    x: Tensor,
    residual: Tensor | None,
    norm: Call | None,
    layers: tuple[Call, ...],
    activation: str | None,
    gated: bool,
    **named: Tensor,
) -> list[Tensor]:
    kind, parameters = (norm.composite, norm.arguments("norm", named)) if norm else (None, {})
    operands, attributes = _norm_arguments(kind, x, **parameters)
    arguments = [call.arguments(f"layer{n}", named) for n, call in enumerate(layers)]
    chosen = arguments[0].get("chosen")
    operands += [operand(residual), operand(chosen, int32)]
    for layer in arguments:
        operands += [_packed(layer["weight"]), _packed(layer.get("scales")), operand(layer.get("bias"))]
    attributes["activation"] = ACTIVATIONS[activation] if activation else 0
    attributes["experts"] = 1 if chosen is None else len(arguments[0]["weight"])
    rows, returned = x.shape[:-1] if chosen is None else chosen.shape, arguments[:1] if gated else arguments
    types = [((*rows, layer["weight"].shape[-2]), float32) for layer in returned]
    results = call_kernel("linear", operands, types, attributes)
    return [operand(y, layer.get("dtype", float32)) for y, layer in zip(results, returned, strict=True)]


@embedding_op.lowering("cpu")
def _embedding(table: Tensor, ids: Tensor, dtype: DType, format: Format) -> Tensor | None:
    if not has_kernel_for(table, ids) or format not in FORMATS or table.node.op != "weight":
        return None
    type, attributes = ((*ids.shape, table.shape[1]), float32), {"rows": len(table)}
    rows = custom_call(
        "nxgraph_embedding", _packed(table), operand(ids, int32), results=type, attributes=attributes
    )
    return operand(rows, dtype)


@choose_op.lowering("cpu")
def _choose(
    logits: Tensor, mask: Tensor, penalty: Tensor, params: Tensor | None, noise: Tensor | None
) -> Tensor | None:
    if not has_kernel_for(logits):
        return None
    return call_kernel(
        "choose", [mask, *map(operand, (logits, penalty, params, noise))], [(logits.shape[:1], int32)]
    )[0]


@spinning_all_reduce.lowering("cpu")
def _all_reduce(x: Tensor) -> Tensor:
    return call_kernel("all_reduce", [x, Tensor(_RANK)], [x])[0]


def uninitialized(spec: Spec) -> Node:
    """A buffer that XLA owns but nothing has touched, so that it takes no memory until it is written."""
    return Node("custom-call", (), spec, {"target": "nxgraph_empty", "config": "{}", "ffi": True})
