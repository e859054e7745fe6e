"""What the lowerings of the built-in kernels share. kernels/calls/ is the other side of each call."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nxgraph.graph.custom_call import custom_call, lowering_trace
from nxgraph.graph.dtypes import DType, float32, int32
from nxgraph.graph.node import Node, Spec
from nxgraph.graph.tensor import Tensor
from nxgraph.native import library

# An optional operand that is absent is passed with no elements.
_ABSENT = {
    dtype: Node("constant", (), Spec((0,), dtype), {"value": np.zeros(0, dtype)})
    for dtype in (float32, int32)
}


def operand(x: Tensor | None, dtype: DType = float32) -> Tensor:
    """Convert an operand for a kernel, which computes in float32 and indexes in int32."""
    if x is None:
        return Tensor(_ABSENT[dtype])
    return x if x.dtype == dtype else x.astype(dtype)


def has_kernel_for(*arguments: Any) -> bool:
    """Whether the kernels are installed, and no operand is empty."""
    return library() is not None and not any(isinstance(x, Tensor) and 0 in x.shape for x in arguments)


def call_kernel(
    name: str,
    operands: Sequence[Tensor],
    results: list[Any],
    attributes: dict[str, float] | None = None,
    aliases: dict[int, int] | None = None,
) -> tuple[Tensor, ...]:
    """Call a kernel that shares the cores with the other replicas."""
    attributes = (attributes or {}) | {"replicas": lowering_trace().replicas}
    return custom_call(f"nxgraph_{name}", *operands, results=results, attributes=attributes, aliases=aliases)
