"""How one axis of a tensor is divided among the devices.

A model asks for a `Split`, which does not depend on the number of devices. For a given number it becomes a
`Partition`, which lists the entries of each device. A tensor's `Sharding` is a partition and its axis.
"""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Shape, with_size

PADDING = -1


class Partition:
    """Which entries of an axis of `size` each device holds.

    `index[rank, i]` is the global index of a device's i-th entry, or PADDING. Several devices may hold
    copies of one entry.
    """

    def __init__(self, size: int, index: Array) -> None:
        self.size = size
        self.index = index.astype(np.int32)
        self.local_size: int = index.shape[1]
        self._key = (size, index.shape, self.index.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Partition) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def is_even(self) -> bool:
        """Whether the axis divides evenly, with no padding and no copies."""
        return self.index.size == self.size

    @functools.cached_property
    def is_contiguous(self) -> bool:
        """Whether concatenating the shards gives the axis in order, followed by padding."""
        flat = self.index.ravel()
        return bool((flat[: self.size] == np.arange(self.size)).all() and (flat[self.size :] < 0).all())

    @functools.cached_property
    def inverse(self) -> Array:
        """The position of each global index in the concatenated shards. Of several copies it is the first."""
        values, positions = np.unique(self.index, return_index=True)
        return positions[values >= 0].astype(np.int32)

    def flattened(self, outer: int, inner: int) -> Partition:
        """Return the partition after a reshape from `[outer, size, inner]` to one axis."""
        if outer == inner == 1:
            return self
        index = self.index[:, None, :, None]
        merged = (np.arange(outer)[:, None, None] * self.size + index) * inner + np.arange(inner)
        merged = np.where(index < 0, PADDING, merged)
        return Partition(outer * self.size * inner, merged.reshape(len(index), -1))

    def unflattened(self, outer: int, inner: int) -> Partition | None:
        """Undo `flattened`. The result is None if that would move entries between devices."""
        if self.local_size % (outer * inner):
            return None
        first = self.index.reshape(len(self.index), outer, -1, inner)[:, 0, :, 0]
        partition = Partition(self.size // (outer * inner), first // inner)
        return (
            partition
            if first.max() // inner < partition.size and partition.flattened(outer, inner) == self
            else None
        )


class Sharding(NamedTuple):
    """The one axis of a tensor that is split, and how it is split."""

    axis: int
    partition: Partition

    def local_shape(self, shape: Shape) -> Shape:
        return with_size(shape, self.axis, self.partition.local_size)

    def at(self, axis: int) -> Sharding:
        return Sharding(axis, self.partition)

    def __str__(self) -> str:
        return f"axis {self.axis} split {len(self.partition.index)} x {self.partition.local_size}"


@dataclass(frozen=True)
class Split:
    """The size of an axis that is divided among the devices.

    The axis consists of `groups` equal groups, and a device holds whole groups. If there are more devices
    than groups, several may share a group: they divide it if it has several entries, and else copy it.
    """

    size: int
    groups: int
    max_devices_per_group: int = 1

    def partition(self, tp: int) -> Partition:
        return _partition(self, tp)


@functools.lru_cache(maxsize=256)
def _partition(split: Split, tp: int) -> Partition:
    devices_per_group = max(1, min(split.max_devices_per_group, tp // split.groups))
    index = np.arange(split.size).reshape(split.groups, -1)
    if index.shape[1] == 1:
        index = index.repeat(devices_per_group, axis=1)
    index = np.pad(index, [(0, 0), (0, -index.shape[1] % devices_per_group)], constant_values=PADDING)
    index = index.reshape(split.groups * devices_per_group, -1)
    index = np.pad(index, [(0, -len(index) % tp), (0, 0)], constant_values=PADDING)
    return Partition(split.size, index.reshape(tp, -1))


def split(size: int) -> Split:
    """Mark an axis of a weight as divided among the devices. Any size works with any `tp`."""
    if not isinstance(size, int | np.integer) or size < 1:
        raise Error(f"split needs a positive size, not {size!r}")
    return Split(int(size), int(size))


def heads(query_heads: int, kv_heads: int) -> tuple[Split, Split]:
    """Split query heads and key-value heads so that each query head shares a device with its own KV head."""
    counts = all(isinstance(n, int | np.integer) and n > 0 for n in (query_heads, kv_heads))
    if not counts or query_heads % kv_heads:
        raise Error(f"{query_heads} query heads do not divide among {kv_heads} key-value heads")
    group = query_heads // kv_heads
    return Split(query_heads, kv_heads, group), Split(kv_heads, kv_heads, group)


@functools.lru_cache(maxsize=256)
def reshaped(sharding: Sharding, old: Shape, new: Shape) -> Sharding | None:
    """Return the sharding after a reshape, or None if the reshape would move entries between devices."""
    before, after = math.prod(old[: sharding.axis]), math.prod(old[sharding.axis + 1 :])
    # A split axis of one entry could join either neighbour. It joins the later one, which is not the tokens.
    # A reshape that adds axes gives it back its own.
    for axis in sorted(range(len(new)), key=lambda axis: ((new[axis] == 1) != (len(new) > len(old)), -axis)):
        new_before, new_after = math.prod(new[:axis]), math.prod(new[axis + 1 :])
        outer, inner = math.gcd(before, new_before), math.gcd(after, new_after)
        if outer != min(before, new_before) or inner != min(after, new_after):
            continue
        if new_before * new[axis] < before or before * sharding.partition.size < new_before:
            continue
        merged = sharding.partition.flattened(before // outer, after // inner)
        if partition := merged.unflattened(new_before // outer, new_after // inner):
            return Sharding(axis, partition)
    return None
