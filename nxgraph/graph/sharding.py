"""How one axis of a tensor is spread over the devices."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Shape

PADDING = -1


class Layout:
    """`index[rank, i]` is the logical index of a device's i-th entry, or PADDING. An index may repeat."""

    def __init__(self, size: int, index: Array) -> None:
        self.size = size
        self.index = index.astype(np.int32)
        self.local: int = index.shape[1]
        self._key = (size, index.shape, self.index.tobytes())

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Layout) and self._key == other._key

    def __hash__(self) -> int:
        return hash(self._key)

    @property
    def exact(self) -> bool:
        """Whether there is neither padding nor a copy."""
        return self.index.size == self.size

    @functools.cached_property
    def in_order(self) -> bool:
        """Whether the devices' entries, end to end, are the axis followed by padding."""
        flat = self.index.ravel()
        return bool((flat[: self.size] == np.arange(self.size)).all() and (flat[self.size :] < 0).all())

    @functools.cached_property
    def owners(self) -> Array:
        """For each logical index, its first place among the devices' entries end to end."""
        values, places = np.unique(self.index, return_index=True)
        return places[values >= 0].astype(np.int32)

    def widened(self, outer: int, inner: int) -> Layout:
        """The layout after merging with whole axes of `outer` entries before and `inner` after."""
        if outer == inner == 1:
            return self
        index = self.index[:, None, :, None]
        merged = (np.arange(outer)[:, None, None] * self.size + index) * inner + np.arange(inner)
        merged = np.where(index < 0, PADDING, merged)
        return Layout(outer * self.size * inner, merged.reshape(len(index), -1))

    def narrowed(self, outer: int, inner: int) -> Layout | None:
        """The inverse of `widened`, where there is one."""
        if self.local % (outer * inner):
            return None
        first = self.index.reshape(len(self.index), outer, -1, inner)[:, 0, :, 0]
        layout = Layout(self.size // (outer * inner), first // inner)
        return layout if first.max() // inner < layout.size and layout.widened(outer, inner) == self else None


class Sharding(NamedTuple):
    axis: int
    layout: Layout

    def local_shape(self, shape: Shape) -> Shape:
        return (*shape[: self.axis], self.layout.local, *shape[self.axis + 1 :])

    def at(self, axis: int) -> Sharding:
        return Sharding(axis, self.layout)

    def __str__(self) -> str:
        return f"axis {self.axis} split {len(self.layout.index)} x {self.layout.local}"


@dataclass(frozen=True)
class Split:
    """The size of an axis that is divided among the devices.

    The axis is `groups` groups that stay together. Where the devices outnumber the groups, a group is
    spread over up to `spread` of them: divided if it has several entries, copied if it has one.
    """

    size: int
    groups: int
    spread: int = 1

    def layout(self, tp: int) -> Layout:
        return _layout(self, tp)


@functools.lru_cache(maxsize=256)
def _layout(split: Split, tp: int) -> Layout:
    devices_a_group = max(1, min(split.spread, tp // split.groups))
    index = np.arange(split.size).reshape(split.groups, -1)
    if index.shape[1] == 1:
        index = index.repeat(devices_a_group, axis=1)
    index = np.pad(index, [(0, 0), (0, -index.shape[1] % devices_a_group)], constant_values=PADDING)
    index = index.reshape(split.groups * devices_a_group, -1)
    index = np.pad(index, [(0, -len(index) % tp), (0, 0)], constant_values=PADDING)
    return Layout(split.size, index.reshape(tp, -1))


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
    """Where the split lands after a reshape that moves nothing between devices, if anywhere."""
    before, after = math.prod(old[: sharding.axis]), math.prod(old[sharding.axis + 1 :])
    for axis in sorted(range(len(new)), key=lambda axis: new[axis] == 1):
        new_before, new_after = math.prod(new[:axis]), math.prod(new[axis + 1 :])
        outer, inner = math.gcd(before, new_before), math.gcd(after, new_after)
        if outer != min(before, new_before) or inner != min(after, new_after):
            continue
        if new_before * new[axis] < before or before * sharding.layout.size < new_before:
            continue
        merged = sharding.layout.widened(before // outer, after // inner)
        if layout := merged.narrowed(new_before // outer, new_after // inner):
            return Sharding(axis, layout)
    return None
