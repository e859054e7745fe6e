"""What the lowerings of the built-in kernels share. kernels/calls/ is the other side of each call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nxgraph.graph.custom_call import custom_call, lowering_trace
from nxgraph.graph.dtypes import DType, bfloat16, float16, float32, int32
from nxgraph.graph.node import Node, Spec
from nxgraph.graph.tensor import Tensor
from nxgraph.graph.trace import emit
from nxgraph.native import library

# The number of each float type in kernels/kernels.h.
TYPES = {float32: 0, bfloat16: 1, float16: 2}

# An optional operand that is absent is passed with no elements.
_ABSENT = {
    dtype: Node("constant", (), Spec((0,), dtype), {"value": np.zeros(0, dtype)})
    for dtype in (float32, int32)
}


def operand(x: Tensor | None, dtype: DType = float32) -> Tensor:
    """Convert an operand for a kernel, which computes in float32 and indexes in int32."""
    if x is None:
        return Tensor(_ABSENT[dtype])
    inner = x.node.operands[0] if x.node.op == "reshape" else x.node
    if inner.op == "convert" and inner.attrs.get("exact") and dtype == float32:
        return Tensor(inner.operands[0]).reshape(x.shape)
    return x if x.dtype == dtype else x.astype(dtype)


def rounded(y: Tensor, dtype: DType) -> Tensor:
    """Convert a float32 result that a kernel has rounded to `dtype`. The next kernel takes `y` itself."""
    if dtype == float32:
        return y
    return Tensor(emit("convert", (y.node,), Spec(y.shape, dtype), exact=True))


def has_kernel_for(*arguments: Any) -> bool:
    """Whether the kernels are installed, and no operand is empty."""
    return library() is not None and not any(isinstance(x, Tensor) and 0 in x.shape for x in arguments)


def call_kernel(name: str, operands: Sequence[Tensor], results: list[Any]) -> tuple[Tensor, ...]:
    """Call a kernel that has a custom call of its own. It shares the cores with the other replicas."""
    attributes = {"replicas": lowering_trace().replicas}
    return custom_call(f"nxgraph_{name}", *operands, results=results, attributes=attributes)


def chain_kernel(
    name: str,
    numbers: Sequence[float],
    operands: Sequence[Tensor],
    results: list[Spec],
    aliases: dict[int, int] | None = None,
) -> list[Tensor]:
    """Call a kernel that chains.py joins with its neighbours. `aliases` maps results to their operands."""
    nodes = tuple([x.node for x in operands])
    call = emit("kernel", nodes, results, name=name, numbers=numbers, aliases=aliases or {})
    return [Tensor(result) for result in call.results()]
