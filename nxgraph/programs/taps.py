"""Joining a tapped tensor from the steps that computed its parts."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Shape
from nxgraph.graph.resizing import Resizer
from nxgraph.programs.tracing import Sizes


@dataclass(frozen=True)
class Tap:
    """A tensor of `shape` when traced with `sizes`.

    `layout` is the axis that holds its tokens and how many entries in a row each has there, or None if the
    tensor does not depend on tokens.
    """

    shape: Shape
    sizes: Sizes
    layout: tuple[int, int] | None
    in_head: bool

    def shape_for(self, tokens: int) -> Shape:
        """The shape for one whole sequence."""
        return tuple(map(Resizer(dict.fromkeys(self.sizes, tokens)).size, self.shape))

    def part(self, array: Array, rows: range, length: int) -> Array:
        """Copy the part of a step's array that belongs to these tokens, of a sequence of `length`."""
        if not self.layout:
            return array.copy()
        if self.shape[-1] == self.sizes.keys:  # attention scores, for as many keys as the step's bucket has
            array = array[..., :length]
            array = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, length - array.shape[-1])])
        axis, run = self.layout
        repeats = self.shape[axis] // (self.sizes.tokens * run)
        before, after = math.prod(array.shape[:axis]) * repeats, math.prod(array.shape[axis + 1 :]) * run
        return array.reshape(before, -1, after)[:, rows.start : rows.stop].copy()

    def joined(self, parts: Sequence[Array], length: int) -> Array:
        if not self.layout:
            return parts[0]
        whole = (np.concatenate(parts, 1) if len(parts) > 1 else parts[0]).reshape(self.shape_for(length))
        is_scores = self.shape[2:] == (1, self.sizes.keys)
        return whole.swapaxes(0, 2) if is_scores else whole
