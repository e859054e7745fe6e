"""Following a weight's recipe to each device's array, and putting devices' arrays back together."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from nxgraph.graph.dtypes import Array
from nxgraph.graph.recipes import Derived, Rank, Shard, Source, Stored
from nxgraph.graph.sharding import Sharding

Reader: TypeAlias = Callable[[Stored], Array]


def shards(source: Source, read: Reader, tp: int) -> list[Array]:
    """One array for each device."""
    arrays = _evaluate(source, read, tp)
    return [np.ascontiguousarray(array).reshape(array.shape) for array in arrays] * (tp // len(arrays))


def _evaluate(source: Source, read: Reader, tp: int) -> list[Array]:
    """One array for each device, or a single one if all have the same."""
    match source:
        case Stored():
            return [read(source)]
        case Rank():
            return [np.array([rank], np.int32) for rank in range(tp)]
        case Shard():
            (whole,) = _evaluate(source.source, read, tp)
            return [_part(whole, source.sharding, rank) for rank in range(tp)]
        case Derived():
            inputs = [_evaluate(input, read, tp) for input in source.inputs]
            return [source.function(*arrays, *source.args) for arrays in zip(*inputs, strict=True)]


def _part(whole: Array, sharding: Sharding, rank: int) -> Array:
    index, before = sharding.partition.index[rank], (slice(None),) * sharding.axis
    if index[0] >= 0 and (np.diff(index) == 1).all():
        return np.asarray(whole[(*before, slice(index[0], index[-1] + 1))])
    part: Array = whole.take(np.maximum(index, 0), sharding.axis)
    part[(*before, index < 0)] = 0
    return part


def assemble(parts: Sequence[Array], sharding: Sharding) -> Array:
    """The whole tensor, from each device's part."""
    return np.concatenate(parts, sharding.axis).take(sharding.partition.inverse, sharding.axis)
