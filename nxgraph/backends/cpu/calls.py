"""The custom calls, in the form that kernels/handlers.cc takes them. They compute in float32."""

from collections.abc import Sequence

import numpy as np

from nxgraph.backends.cpu.packing import packed
from nxgraph.graph.dtypes import DType, float32, int32
from nxgraph.graph.node import Node, Shape, Spec, converted
from nxgraph.graph.recipes import Rank, weight
from nxgraph.quant.floats import FLOATS
from nxgraph.quant.int8 import INT8

FORMATS = (FLOATS, INT8)  # the weight formats that the kernels read
TARGETS = [
    f"nxgraph_{name}"
    for name in ("linear", "embedding", "norm", "attention", "choose", "all_reduce", "empty")
]
PAGE_SIZE = 16

# Numbered as in kernels/kernels.h.
NORMS = {"rms_norm": 1, "layer_norm": 2}
ACTIVATIONS = {
    "relu": 1,
    **dict.fromkeys(["silu", "swish"], 2),
    **dict.fromkeys(["gelu", "gelu_python"], 3),
    **dict.fromkeys(["gelu_new", "gelu_fast", "gelu_accurate", "gelu_pytorch_tanh", "gelu_python_tanh"], 4),
    "quick_gelu": 5,
}

_NO_FLOATS, _NO_INTEGERS = (
    Node("constant", (), Spec((0,), dtype), {"value": np.zeros(0, dtype)}) for dtype in (float32, int32)
)
_RANK = weight(Rank(), Spec((1,), int32))


def _floats(node: Node | None) -> Node:
    return converted(node, float32) if node else _NO_FLOATS


def _integers(node: Node | None) -> Node:
    return converted(node, int32) if node else _NO_INTEGERS


def _attribute(value: float) -> str:
    return (
        f"{np.float32(value).view(np.uint32):#010x} : f32" if isinstance(value, float) else f"{value:d} : i64"
    )


def _call(
    name: str,
    operands: Sequence[Node],
    results: Sequence[Spec],
    attributes: dict[str, float],
    origin: Node,
    aliases: dict[int, int] | None = None,
) -> list[Node]:
    specs = [Spec(shape, dtype if dtype == int32 else float32) for shape, dtype in results]
    config = ", ".join(f"{key} = {_attribute(value)}" for key, value in attributes.items())
    attrs = {"target": f"nxgraph_{name}", "config": f"{{{config}}}", "ffi": True, "aliases": aliases or {}}
    call = Node("custom-call", tuple(operands), specs if specs[1:] else specs[0], attrs, origin.location)
    return [converted(node, spec.dtype) for node, spec in zip(call.results(), results, strict=True)]


def _norm_operands(node: Node) -> list[Node]:
    return [_floats(node.named.get(name)) for name in ("x", "weight", "bias")]


def _norm_attributes(node: Node | None) -> dict[str, float]:
    numbers = {name: float(node.attrs.get(name, 0) if node else 0) for name in ("eps", "offset")}
    return {"norm": NORMS[node.op] if node else 0, **numbers}


def norm(node: Node, tp: int) -> list[Node]:
    return _call("norm", _norm_operands(node), [node.spec], _norm_attributes(node) | {"replicas": tp}, node)


def linear(
    layers: Sequence[Node],
    tp: int,
    *,
    norm: Node | None = None,
    activation: str | None = None,
    gated: bool = False,
    residual: Node | None = None,
) -> list[Node]:
    """Linear layers of one input, which is `norm` if that is given. If `gated`, two give one result."""
    first = layers[0].named
    operands = _norm_operands(norm) if norm else [_floats(first["x"]), _NO_FLOATS, _NO_FLOATS]
    operands += [_floats(residual), _integers(first.get("chosen"))]
    for named in (layer.named for layer in layers):
        scales = packed(named["scales"]) if "scales" in named else _NO_FLOATS
        operands += [packed(named["weight"]), scales, _floats(named.get("bias"))]
    attributes = _norm_attributes(norm) | {
        "activation": ACTIVATIONS[activation] if activation else 0,
        "experts": first["weight"].shape[0] if "chosen" in first else 1,
        "replicas": tp,
    }
    results = [layer.spec for layer in (layers[:1] if gated else layers)]
    return _call("linear", operands, results, attributes, layers[0])


def embedding(node: Node) -> list[Node]:
    table, ids = node.operands
    return _call("embedding", [packed(table), _integers(ids)], [node.spec], {"rows": table.shape[0]}, node)


def attention(node: Node, tp: int, rotations: tuple[Node, Node] | None) -> list[Node]:
    """`rotations` are the two nodes that made q and k, by the same angles."""
    named = node.named
    q, k = (rotation.named["x"] for rotation in rotations) if rotations else (named["q"], named["k"])
    angles = rotations[0].named if rotations else {}
    operands = [_floats(x) for x in (q, k, named["v"], named["pool"])]
    operands += [_integers(named.get(name)) for name in ("positions", "slots", "tables", "sequences")]
    operands += [_floats(x) for x in (named.get("slopes"), angles.get("cos"), angles.get("sin"))]
    attributes = {
        "scale": float(node.attrs["scale"]),
        "window": min(node.attrs["window"] or 0, 1 << 30),
        "softcap": float(node.attrs["softcap"] or 0),
        "interleaved": bool(rotations and rotations[0].attrs["interleaved"]),
        "replicas": tp,
    }
    return _call("attention", operands, [result.spec for result in node.results()], attributes, node, {1: 3})


def choose(node: Node, tp: int) -> list[Node]:
    floats = [_floats(node.named.get(name)) for name in ("logits", "penalty", "params", "noise")]
    return _call("choose", [node.named["mask"], *floats], [node.spec], {"replicas": tp}, node)


def all_reduce(node: Node, tp: int) -> list[Node]:
    return _call("all_reduce", [*node.operands, _RANK], [node.spec], {"replicas": tp}, node)


def empty(shape: Shape, dtype: DType) -> Node:
    """A buffer that XLA owns but nothing has touched, so that it takes no memory until it is written."""
    return Node(
        "custom-call", (), Spec(shape, dtype), {"target": "nxgraph_empty", "config": "{}", "ffi": True}
    )
