"""Where a tapped tensor has its tokens, so that it can be cut into steps and joined again."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Shape
from nxgraph.graph.resizing import Resizer
from nxgraph.graph.tensor import Tensor
from nxgraph.programs.tracing import Sizes


@dataclass(frozen=True)
class Tap:
    """A tensor of `shape` when traced with `sizes`.

    `layout` is the axis that holds its tokens and how many entries in a row each has there, or None if the
    tensor does not depend on tokens. On the host its parts are kept **by token**, as [tokens, entries, keys].
    The last size is 1, unless the tensor holds attention scores.
    """

    shape: Shape
    sizes: Sizes
    layout: tuple[int, int] | None
    in_head: bool

    @property
    def has_keys(self) -> bool:
        return self.shape[-1:] == (self.sizes.keys,)

    @property
    def entries(self) -> int:
        return math.prod(self.shape) // self.sizes.tokens // (self.sizes.keys if self.has_keys else 1)

    @property
    def _is_scores(self) -> bool:
        """A score function sees [tokens, heads, 1, keys], and users see [1, heads, tokens, keys]."""
        return bool(self.layout) and self.shape[2:] == (1, self.sizes.keys)

    @property
    def _before(self) -> int:
        """How many times the tensor's memory goes through all the tokens."""
        assert self.layout
        axis, run = self.layout
        return math.prod(self.shape[: axis + 1]) // (self.sizes.tokens * run)

    def _resized(self, sizes: Sizes) -> Shape:
        return tuple(map(Resizer(dict(zip(self.sizes, sizes, strict=True))).size, self.shape))

    def shape_for(self, tokens: int) -> Shape:
        """The shape that users see for one whole sequence."""
        shape = self._resized(Sizes(tokens, tokens))
        return (1, shape[1], tokens, tokens) if self._is_scores else shape

    def _by_token(self, array: Array) -> Array:
        keys = array.shape[-1] if self.has_keys else 1
        return array.reshape(self._before, -1, self.entries // self._before, keys).swapaxes(0, 1)

    def part(self, array: Array, rows: range, length: int) -> Array:
        """Copy the part of a step's array that belongs to these tokens, of a sequence of `length`."""
        if not self.layout:
            return array.copy()
        own = self._by_token(array)[rows.start : rows.stop, ..., : max(length, 1)]
        return own.copy().reshape(len(rows), self.entries, -1)

    def joined(self, parts: Sequence[Array]) -> Array:
        """A whole sequence's array, as users see it."""
        if not self.layout:
            return parts[0]
        length = sum(map(len, parts))
        if self.has_keys:
            parts = [
                np.pad(x, [(0, 0), (0, 0), (0, max(0, length - x.shape[2]))])[..., :length] for x in parts
            ]
        whole = np.concatenate(parts) if len(parts) > 1 else parts[0]
        whole = (
            whole.reshape(length, self._before, -1)
            .swapaxes(0, 1)
            .reshape(self._resized(Sizes(length, length)))
        )
        return whole.swapaxes(0, 2) if self._is_scores else whole

    def split(self, whole: Array) -> Array:
        """The reverse of `joined`."""
        parts = self._by_token(whole.swapaxes(0, 2) if self._is_scores else whole)
        return parts.reshape(len(parts), self.entries, -1)

    def in_step(self, rows: Tensor, keys: int) -> Tensor:
        """Give the tensor's own shape to values that have a row for each of a step's tokens."""
        shape = self._resized(Sizes(len(rows), keys))
        return (
            rows.reshape(len(rows), self._before, -1).swapaxes(0, 1) if self._before > 1 else rows
        ).reshape(shape)
