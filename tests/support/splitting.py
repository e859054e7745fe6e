"""Split tensors whose padding holds poison, so that any leak shows in a result."""

import re

import numpy as np

from nxgraph.graph.dtypes import FLOATS, limits
from nxgraph.graph.sharding import Sharding
from nxgraph.graph.tensor import Tensor
from nxgraph.ops import indexing
from nxgraph.ops.collectives import rank


class Poisoned:
    """`parts` goes into a jitted function as an argument, where `tensor(parts)` makes it the split tensor."""

    def __init__(self, array, axis, split, tp):
        self.sharding = Sharding(axis, split.partition(tp))
        poison = np.full_like(
            array.take([0], axis), np.nan if array.dtype in FLOATS else limits(array.dtype)[1]
        )
        padded = np.concatenate([array, poison], axis)  # padding's index is -1
        self.parts = np.stack([padded.take(index, axis) for index in self.sharding.partition.index])

    def tensor(self, parts):
        return Tensor(indexing.gather(parts, rank(), 0).node, self.sharding)


def collectives(lowered):
    return re.findall(
        r" (all-reduce|all-gather)\(", lowered.text().replace("nxgraph_all_reduce", " all-reduce(")
    )
