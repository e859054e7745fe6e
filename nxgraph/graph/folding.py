"""Constant folding with numpy, for the checks of indices that run when a model loads.

Arrays here are compact: an axis along which nothing varies has size 1, and broadcasts to the node's shape.
"""

import itertools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Node, Shape, with_size

MOVES = {"broadcast", "reshape", "transpose", "reverse", "slice", "pad", "concatenate"}
_AS_IN_NUMPY = "add subtract multiply maximum minimum power abs sign floor ceil sqrt log tanh"
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in _AS_IN_NUMPY.split()},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"negate": np.negative, "exponential": np.exp, "select": np.where, "convert": np.asarray},
    **{"divide": np.true_divide, "remainder": np.fmod},  # XLA truncates, as the final cast does
}
FOLDABLE = {*MOVES, *_FUNCTIONS, "compare", "constant", "gather", "iota", "reduce"}


def compact(array: Array) -> Array:
    for axis, size in enumerate(array.shape):
        if size > 1 and (array == (first := array.take([0], axis))).all():
            array = first
    return array


def expanded(array: Array, axis: int, size: int) -> Array:
    """Broadcast one axis of a compact array to its full size."""
    return np.broadcast_to(array, with_size(array.shape, axis, size))


def _reshaped(array: Array, old: Shape, new: Shape) -> Array:
    """Reshape a compact array. Axes that the reshape merges are expanded only if one of them varies."""
    ends = [list(itertools.accumulate(shape, operator.mul)) for shape in (old, new)]
    cuts = sorted({1, *ends[0]} & {1, *ends[1]})
    blocks = [[next(cut for cut in cuts if cut >= end) for end in own] for own in ends]
    varying = {block for block, size in zip(blocks[0], array.shape, strict=True) if size > 1}
    before, after = (
        [size if block in varying else 1 for block, size in zip(own, shape, strict=True)]
        for own, shape in zip(blocks, (old, new), strict=True)
    )
    return compact(np.broadcast_to(array, before).reshape(after))


def moved(node: Node, arrays: Sequence[Array]) -> Array:
    """Apply a node that only moves entries (one of `MOVES`) to its operands' values."""
    array, old, axes = arrays[0], node.operands[0].shape, node.attrs.get("dimensions", [])
    match node.op:
        case "broadcast":
            return np.expand_dims(array, [axis for axis in range(len(node.shape)) if axis not in axes])
        case "reshape":
            return _reshaped(array, old, node.shape)
        case "transpose":
            return array.transpose(axes)
        case "reverse":
            return np.flip(array, axes)
        case "slice":
            bounds = zip(node.attrs["bounds"], array.shape, strict=True)
            return compact(array[tuple(slice(*bound) if size > 1 else slice(None) for bound, size in bounds)])
        case "pad":
            for axis, width in enumerate(node.attrs["widths"]):
                array = expanded(array, axis, old[axis]) if any(width) else array
            return compact(np.pad(array, node.attrs["widths"], constant_values=arrays[1]))
    (axis,) = axes
    others = np.broadcast_shapes(*(with_size(x.shape, axis, 1) for x in arrays))
    parts = [
        np.broadcast_to(x, with_size(others, axis, operand.shape[axis]))
        for x, operand in zip(arrays, node.operands, strict=True)
    ]
    return compact(np.concatenate(parts, axis))


def gathered(node: Node, table: Array, indices: Array) -> Array:
    return table.take(indices[..., 0], node.attrs["axis"], mode="clip")


def _folded(node: Node, arrays: Sequence[Array]) -> Array:
    match node.op:
        case "constant":
            return np.asarray(node.attrs["value"])
        case "iota":
            return np.arange(node.shape[0], dtype=node.dtype)
        case "gather":
            return gathered(node, *arrays)
        case "reduce":
            array, axes = arrays[0], tuple(node.attrs["dimensions"])
            for axis in axes:
                array = expanded(array, axis, node.operands[0].shape[axis])
            reducer = getattr(np, node.attrs["reducer"])
            return np.asarray(reducer.reduce(array, axes, node.dtype, initial=arrays[1][()]))
        case "compare":
            return np.asarray(getattr(operator, node.attrs["direction"].lower())(*arrays))
    if node.op in MOVES:
        return moved(node, arrays)
    with np.errstate(all="ignore"):
        return np.asarray(_FUNCTIONS[node.op](*arrays)).astype(node.dtype, copy=False)


def fold(nodes: Sequence[Node], leaves: Mapping[Node, Array]) -> Array:
    """Evaluate the last of `nodes`, which are sorted operands first. `leaves` holds the known values."""
    values = dict(leaves)
    for node in nodes:
        if node not in values:
            values[node] = _folded(node, [values[operand] for operand in node.operands])
    return values[nodes[-1]]
