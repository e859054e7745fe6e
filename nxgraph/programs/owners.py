"""Arrays that say which token each entry of a tensor comes from, for the check in mixing.py.

They are compact, as in graph/folding.py. None stands for a tensor that depends on no token.
"""

from collections.abc import Sequence

import numpy as np

from nxgraph.graph.dtypes import Array
from nxgraph.graph.folding import compact
from nxgraph.graph.node import Node

NOBODY = -1  # the owner of an entry that comes from no token


class Conflict(Exception):
    """Two tokens meet in one entry."""


def tokens_in(owners: Array) -> Array:
    return np.unique(owners[owners != NOBODY])


def merged(*arrays: Array | None) -> Array | None:
    """The owners of an elementwise result."""
    if not (owned := [x for x in arrays if x is not None]):
        return None
    first = owned[0]
    for other in owned[1:]:
        if other is not first and not np.array_equal(first, other):
            clash = (first != other) & (first != NOBODY) & (other != NOBODY)
            if clash.any() or not np.array_equal(tokens_in(first), tokens_in(other)):
                raise Conflict
            first = compact(np.maximum(first, other))
    return first


def reduced(owners: Array, axes: Sequence[int]) -> Array:
    """The owners of a reduction over `axes`."""
    owner: Array = owners.max(tuple(axes), keepdims=True)
    if owner.size != owners.size and ((owners != owner) & (owners != NOBODY)).any():
        raise Conflict
    return owner.squeeze(tuple(axes))


def or_nobody(owners: Array | None, node: Node) -> Array:
    return np.full([1] * len(node.shape), NOBODY, np.int16) if owners is None else owners


def with_axes(owners: Array | None, before: int, after: int, at: int = 0) -> Array | None:
    """Add `before` axes at position `at`, and `after` axes at the end."""
    if owners is None:
        return None
    return owners.reshape(*owners.shape[:at], *[1] * before, *owners.shape[at:], *[1] * after)


def find_layout(owners: Array, count: int) -> tuple[int, int] | None:
    """The axis that holds all `count` tokens in order, and how many entries in a row each has there."""
    for axis, size in enumerate(owners.shape):
        if size % count == 0:
            try:
                line = reduced(owners, [other for other in range(owners.ndim) if other != axis])
            except Conflict:
                return None
            run = max(1, int((line > 0).argmax()))
            if size % (run * count) == 0:
                line = line.reshape(-1, count, run)
                return (axis, run) if (line == np.arange(count)[:, None]).all() else None
    return None


def of_dot(node: Node, arrays: Sequence[Array | None]) -> Array | None:
    """The owners of a matrix product."""
    sides, batched = [], len(node.attrs["batch"][0])
    for side, (array, operand) in enumerate(zip(arrays, node.operands, strict=True)):
        batch, summed = node.attrs["batch"][side], node.attrs["contracting"][side]
        free = [axis for axis in range(len(operand.shape)) if axis not in (*batch, *summed)]
        if array is not None:
            array = reduced(array.transpose([*summed, *batch, *free]), range(len(summed)))
        others = len(node.shape) - batched - len(free)
        sides.append(with_axes(array, others * side, others * (1 - side), batched))
    return merged(*sides)
