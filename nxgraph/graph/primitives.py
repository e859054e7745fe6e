"""The primitives: one function per HLO instruction, from nodes to a node.

Each function holds the shape rule of its instruction. Primitives see one device's arrays and know nothing of
sharding or type promotion. They trust their arguments, which the operations in `nxgraph.ops` have checked.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from nxgraph.graph import dtypes
from nxgraph.graph.dtypes import DType
from nxgraph.graph.node import Node, Shape, Spec, with_size
from nxgraph.graph.trace import current, emit


def parameter(spec: Spec) -> Node:
    return emit("input", (), spec)


def constant(value: Any, dtype: DType | None = None) -> Node:
    """Copy `value` into the graph, so that a later change to it has no effect."""
    array = np.array(dtypes.as_array(value, dtype))
    return emit("constant", (), Spec(array.shape, array.dtype), value=array)


def iota(size: int) -> Node:
    return emit("iota", (), Spec((size,), dtypes.int32), dimensions=[0])


def convert(x: Node, dtype: DType) -> Node:
    return x if x.dtype == dtype else emit("convert", (x,), Spec(x.shape, dtype))


def bitcast(x: Node, dtype: DType) -> Node:
    """Read the bits of `x` as another type of the same size."""
    return emit("bitcast-convert", (x,), Spec(x.shape, dtype))


def elementwise(opcode: str, *operands: Node) -> Node:
    """Apply an opcode to operands of one shape and type. Only the condition of a "select" may differ."""
    return emit(opcode, operands, operands[-1].spec)


def compare(direction: str, a: Node, b: Node) -> Node:
    return emit("compare", (a, b), Spec(a.shape, dtypes.bool_), direction=direction)


def reshape(x: Node, shape: Shape) -> Node:
    return emit("reshape", (x,), Spec(shape, x.dtype))


def broadcast_in_dim(x: Node, shape: Shape, dimensions: list[int]) -> Node:
    """Broadcast `x` to `shape`, in which its axis `i` becomes axis `dimensions[i]`."""
    return emit("broadcast", (x,), Spec(shape, x.dtype), dimensions=dimensions)


def broadcast_to(x: Node, shape: Shape) -> Node:
    """Broadcast by numpy's rule. HLO cannot stretch an axis of size 1, so a reshape first drops those."""
    if x.shape == shape:
        return x
    kept = [axis for axis, size in enumerate(x.shape, len(shape) - len(x.shape)) if size == shape[axis]]
    if len(kept) < len(x.shape):
        x = reshape(x, tuple(shape[axis] for axis in kept))
    return broadcast_in_dim(x, shape, kept)


def transpose(x: Node, order: list[int]) -> Node:
    return emit("transpose", (x,), Spec(tuple(x.shape[axis] for axis in order), x.dtype), dimensions=order)


def reverse(x: Node, axes: list[int]) -> Node:
    return emit("reverse", (x,), x.spec, dimensions=axes)


def slice(x: Node, bounds: list[tuple[int, int, int]]) -> Node:
    """Slice each axis by its (start, stop, step)."""
    shape = tuple(len(range(*bound)) for bound in bounds)
    return x if shape == x.shape else emit("slice", (x,), Spec(shape, x.dtype), bounds=bounds)


def slice_in_dim(x: Node, start: int, stop: int, axis: int) -> Node:
    return slice(x, [(start, stop, 1) if n == axis else (0, size, 1) for n, size in enumerate(x.shape)])


def pad(x: Node, value: Node, widths: list[list[int]]) -> Node:
    """Add (before, after) copies of the scalar `value` to each axis."""
    shape = tuple(size + sum(width) for size, width in zip(x.shape, widths, strict=True))
    return emit("pad", (x, value), Spec(shape, x.dtype), widths=widths)


def concatenate(parts: Sequence[Node], axis: int) -> Node:
    shape = with_size(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
    return emit("concatenate", tuple(parts), Spec(shape, parts[0].dtype), dimensions=[axis])


def gather(x: Node, indices: Node, axis: int) -> Node:
    """Compute `numpy.take(x, indices, axis)`, for indices that are in range."""
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    return emit("gather", (x, reshape(indices, (*indices.shape, 1))), Spec(shape, x.dtype), axis=axis)


def scatter(x: Node, indices: Node, rows: Node) -> Node:
    """Compute `x` after `x[indices] = rows`, for a vector of indices that are in range."""
    return emit("scatter", (x, reshape(indices, (*indices.shape, 1)), rows), x.spec)


def reduce(opcode: str, x: Node, identity: float, axes: list[int]) -> Node:
    """Reduce `axes` with a binary opcode. `identity` is its identity element, such as 0 for "add"."""
    spec = Spec(tuple(size for axis, size in enumerate(x.shape) if axis not in axes), x.dtype)
    return emit("reduce", (x, constant(identity, x.dtype)), spec, dimensions=axes, reducer=opcode)


def dot(a: Node, b: Node, contracting: list[list[int]], batch: list[list[int]]) -> Node:
    """Compute JAX's `dot_general`. `contracting` and `batch` list the axes of `a`, then those of `b`.

    The result has the batch axes, then the free axes of `a`, then those of `b`. Floats give float32.
    """
    shape = [a.shape[axis] for axis in batch[0]]
    for x, summed, shared in zip((a, b), contracting, batch, strict=True):
        shape += [size for axis, size in enumerate(x.shape) if axis not in summed + shared]
    spec = Spec(tuple(shape), dtypes.float32 if a.dtype in dtypes.FLOATS else a.dtype)
    return emit("dot", (a, b), spec, contracting=contracting, batch=batch)


def all_reduce(x: Node) -> Node:
    """Sum `x` over the devices."""
    return emit("all-reduce", (x,), x.spec)


def all_gather(x: Node, axis: int) -> Node:
    """Concatenate every device's `x` along `axis`."""
    shape = with_size(x.shape, axis, x.shape[axis] * current().tp)
    return emit("all-gather", (x,), Spec(shape, x.dtype), dimensions=[axis])
