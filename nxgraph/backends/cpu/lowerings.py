"""The lowerings that call the built-in kernels. kernels/handlers.cc is the other side of each call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nxgraph.backends.cpu.fused import Call, fused_linear, rotary_attention, spinning_all_reduce
from nxgraph.backends.cpu.library import library
from nxgraph.backends.cpu.packing import packed
from nxgraph.graph.custom_call import custom_call, lowering_trace
from nxgraph.graph.dtypes import DType, float32, int32
from nxgraph.graph.node import Node, Operation, Spec
from nxgraph.graph.recipes import Rank, weight
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.linear import embedding_op
from nxgraph.nn.norms import layer_norm_op, rms_norm_op
from nxgraph.nn.paged import paged_attention
from nxgraph.nn.sampler import choose_op
from nxgraph.nn.state import PageLayout
from nxgraph.quant.floats import FLOATS
from nxgraph.quant.format import Format
from nxgraph.quant.int8 import INT8

FORMATS = (FLOATS, INT8)  # the weight formats that the kernels read
TARGETS = [
    f"nxgraph_{name}"
    for name in ("linear", "embedding", "norm", "attention", "choose", "all_reduce", "empty")
]
PAGE_SIZE = 16

# These are numbered as in kernels/kernels.h.
NORMS: dict[Operation | None, int] = {rms_norm_op: 1, layer_norm_op: 2}
ACTIVATIONS = {"relu": 1, "silu": 2, "gelu": 3, "gelu_new": 4, "gelu_fast": 4, "quick_gelu": 5}

# An optional operand that is absent is passed with no elements.
_ABSENT = {
    dtype: Node("constant", (), Spec((0,), dtype), {"value": np.zeros(0, dtype)})
    for dtype in (float32, int32)
}
_RANK = weight(Rank(), Spec((1,), int32))


def _as(x: Tensor | None, dtype: DType = float32) -> Tensor:
    """Convert an operand for a kernel, which computes in float32 and indexes in int32."""
    if x is None:
        return Tensor(_ABSENT[dtype])
    return x if x.dtype == dtype else x.astype(dtype)


def _packed(x: Tensor | None) -> Tensor:
    return _as(None) if x is None else Tensor(packed(x.node))


def _has_kernel_for(*arguments: Any) -> bool:
    """Whether the kernels are installed, and no operand is empty."""
    return library() is not None and not any(isinstance(x, Tensor) and 0 in x.shape for x in arguments)


def _call(
    name: str,
    operands: Sequence[Tensor],
    results: list[Any],
    attributes: dict[str, float] | None = None,
    aliases: dict[int, int] | None = None,
) -> tuple[Tensor, ...]:
    """Call a kernel that shares the cores with the other replicas."""
    attributes = (attributes or {}) | {"replicas": lowering_trace().replicas}
    return custom_call(f"nxgraph_{name}", *operands, results=results, attributes=attributes, aliases=aliases)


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
    return [_as(x), _as(weight), _as(bias)], attributes


def _norm(kind: Operation, x: Tensor, **arguments: Any) -> Tensor | None:
    if not _has_kernel_for(x):
        return None
    operands, attributes = _norm_arguments(kind, x, **arguments)
    return _as(_call("norm", operands, [operands[0]], attributes)[0], x.dtype)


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
    operands += [_as(residual), _as(chosen, int32)]
    for layer in arguments:
        operands += [_packed(layer["weight"]), _packed(layer.get("scales")), _as(layer.get("bias"))]
    attributes["activation"] = ACTIVATIONS[activation] if activation else 0
    attributes["experts"] = 1 if chosen is None else len(arguments[0]["weight"])
    rows, returned = x.shape[:-1] if chosen is None else chosen.shape, arguments[:1] if gated else arguments
    types = [((*rows, layer["weight"].shape[-2]), float32) for layer in returned]
    results = _call("linear", operands, types, attributes)
    return [_as(y, layer.get("dtype", float32)) for y, layer in zip(results, returned, strict=True)]


@embedding_op.lowering("cpu")
def _embedding(table: Tensor, ids: Tensor, dtype: DType, format: Format) -> Tensor | None:
    if not _has_kernel_for(table, ids) or format not in FORMATS or table.node.op != "weight":
        return None
    type, attributes = ((*ids.shape, table.shape[1]), float32), {"rows": len(table)}
    rows = custom_call(
        "nxgraph_embedding", _packed(table), _as(ids, int32), results=type, attributes=attributes
    )
    return _as(rows, dtype)


@rotary_attention.lowering("cpu")
@paged_attention.lowering("cpu")
def _attention(
    q: Tensor,
    k: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    **named: Any,
) -> tuple[Tensor, Tensor] | None:
    if not _has_kernel_for(q, k, *named.values()) or named["layout"] is not PageLayout.KEYS_TRANSPOSED:
        return None
    v, pool = named["v"], named["pool"]
    operands = [_as(x) for x in (q, k, v, pool)]
    operands += [_as(named[name], int32) for name in ("positions", "slots", "tables", "sequences")]
    operands += [_as(x) for x in (named["slopes"], cos, sin)]
    attributes = {
        "scale": float(named["scale"]),
        "window": min(int(named["window"] or 0), 1 << 30),
        "softcap": float(named["softcap"] or 0),
        "interleaved": int(bool(interleaved)),
    }
    types = [((*q.shape[:-1], v.shape[-1]), float32), operands[3]]
    out, written = _call("attention", operands, types, attributes, aliases={1: 3})
    return _as(out, q.dtype), _as(written, pool.dtype)


@choose_op.lowering("cpu")
def _choose(
    logits: Tensor, mask: Tensor, penalty: Tensor, params: Tensor | None, noise: Tensor | None
) -> Tensor | None:
    if not _has_kernel_for(logits):
        return None
    return _call("choose", [mask, *map(_as, (logits, penalty, params, noise))], [(logits.shape[:1], int32)])[
        0
    ]


@spinning_all_reduce.lowering("cpu")
def _all_reduce(x: Tensor) -> Tensor:
    return _call("all_reduce", [x, Tensor(_RANK)], [x])[0]


def uninitialized(spec: Spec) -> Node:
    """A buffer that XLA owns but nothing has touched, so that it takes no memory until it is written."""
    return Node("custom-call", (), spec, {"target": "nxgraph_empty", "config": "{}", "ffi": True})
