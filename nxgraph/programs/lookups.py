"""Checking that a model's tables are large enough for the ids and positions that index them."""

import itertools
from bisect import bisect_left
from collections.abc import Iterator

import numpy as np

from nxgraph.graph.dtypes import Array
from nxgraph.graph.folding import FOLDABLE, fold
from nxgraph.graph.node import Lookup, Node, ordered, transform
from nxgraph.graph.trace import error_at
from nxgraph.nn.cache import KEY_POSITIONS
from nxgraph.nn.recurrence.kinds import Previous


def _without_state(indices: Node) -> list[Node]:
    """Replace each result of `cache.previous` by what was stored, as the two take the same values."""

    def is_previous(node: Node) -> bool:
        return isinstance(node.attrs.get("kind"), Previous)

    def is_opaque(node: Node) -> bool:
        return node.op not in FOLDABLE and not is_previous(node)

    def visit(node: Node) -> Node | None:
        if not is_previous(node):
            return None
        stored, axes = node.operands[1], [0, *range(2, len(node.shape))]
        return Node("broadcast", (stored,), node.type, {"dimensions": axes})

    return transform([indices], visit, keep=filter(is_opaque, ordered([indices], skip=is_opaque)))


class Table:
    """A lookup whose index is computed from a step's `ids`, `positions` and `lengths` alone."""

    def __init__(self, lookup: Lookup, ids: Node, positions: Node, lengths: Node) -> None:
        self._lookup, self._ids, self._positions, self._lengths = lookup, ids, positions, lengths
        self._nodes = ordered(_without_state(lookup.indices), skip=lambda node: node.op not in FOLDABLE)
        leaves = {node for node in self._nodes if node.op not in FOLDABLE}
        self._keys = [node for node in leaves if node.op == KEY_POSITIONS]
        # An index that depends on weights or activations is clamped, as nothing can be known of it here.
        self._known = (
            leaves - {ids, positions, lengths, *self._keys} == set() and 0 not in lookup.indices.shape
        )
        self._by_id = self._known and ids in leaves
        self._by_position = self._known and bool(leaves - {ids})

    def _blocks(self, stop: int) -> Iterator[Array]:
        """The integers below `stop`, in arrays of the traced number of tokens."""
        count = self._ids.shape[0]
        for start in range(0, stop, count):
            yield np.arange(start, start + count, dtype=np.int32).clip(0, stop - 1)

    def _holds(self, ids: Array, positions: Array) -> bool:
        leaves = {self._ids: ids, self._positions: positions, self._lengths: positions + 1}
        for keys in self._keys:  # from the first key that the query sees to the last
            mask, last = keys.attrs["mask"], positions[0]
            first = max(0, last + 1 - (mask.window or last + 1), last - last % (mask.chunk or last + 1))
            leaves[keys] = np.linspace(first, last, keys.shape[0]).astype(np.int32)
        index, size = fold(self._nodes, leaves), self._lookup.size
        return bool(-size <= index.min() and index.max() < size)

    def require_ids(self, vocab_size: int) -> None:
        start = np.zeros(1, np.int32)
        if self._by_id and not all(self._holds(ids, start) for ids in self._blocks(vocab_size)):
            raise error_at(
                self._lookup.location,
                f"this table has {self._lookup.size} rows, which is too few for the model's {vocab_size} "
                "token ids",
            )

    def longest(self, length: int, vocab_size: int) -> int:
        """The most tokens, up to `length`, that a sequence can have before it passes the table's end."""
        ids = np.array([[0], [vocab_size - 1]] if self._by_id else [[0]], np.int32)

        def fails(length: int) -> bool:
            # The first and last ids are tried at every position, and every id at the last position.
            last = np.array([length - 1], np.int32)
            pairs = itertools.chain(
                itertools.product(ids, [last] if self._keys else self._blocks(length)),
                itertools.product(self._blocks(vocab_size) if self._by_id else [], [last]),
            )
            return not all(itertools.starmap(self._holds, pairs))

        if not (self._by_position and fails(length)):
            return length
        if longest := bisect_left(range(1, length + 1), True, key=fails):
            return longest
        raise error_at(
            self._lookup.location, f"this table has {self._lookup.size} rows, and the first token misses them"
        )
