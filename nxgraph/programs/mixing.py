"""Refusing a model function that mixes tokens outside the cache.

A step holds the tokens of many sequences, so a token's result may depend neither on the other tokens nor on
its own place in the step. This check follows each entry of each tensor, and notes which token it comes from.
"""

from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nxgraph.graph import folding
from nxgraph.graph.dtypes import FLOATS, Array
from nxgraph.graph.folding import FOLDABLE, MOVES, compact, expanded
from nxgraph.graph.node import Node, Operation, ordered
from nxgraph.graph.trace import error_at
from nxgraph.nn.cache import CACHE_OPS
from nxgraph.nn.expert_products import expert_linear_op
from nxgraph.nn.routing import route_op
from nxgraph.programs.owners import (
    NOBODY,
    Conflict,
    find_layout,
    merged,
    of_dot,
    or_nobody,
    reduced,
    tokens_in,
    with_axes,
)

_FAR = 10**6  # a position beyond any that a function is likely to treat specially
# These composites may move rows past each other, but each row of a result depends only on the same row of
# these operands. The check takes that on trust, and their own tests show it.
_BY_ROW: dict[Operation | None, tuple[str, ...]] = {
    route_op: ("logits",),
    expert_linear_op: ("x", "chosen", "shares"),
}


class Messages(NamedTuple):
    mixes: str
    counts: str


TOKENS = Messages(
    "this operation mixes tokens, but a step holds the tokens of many sequences: they may meet only in the "
    "cache, as in cache.attend",
    "this value depends on how many tokens the step has, or on their order, but a step holds the tokens of "
    "many sequences: use cache.positions for a token's place in its own sequence",
)
KEYS = Messages(
    "this operation mixes the scores of different keys, which include future tokens and padding: a score "
    "function may mix only heads",
    "this value depends on how many keys the bucket has, or on their order: use k_pos for a token's place",
)


class _Flow(NamedTuple):
    """What one tensor depends on."""

    owners: Array | None = None  # a compact array of each entry's token, or NOBODY
    counter: Node | None = None  # the node that made it depend on the step's size or order
    mover: Node | None = None  # the node that cut or reordered the tokens, while they are out of order
    is_copied: bool = False  # whether every token has the same values, so that their order cannot matter


def _compared_with_inputs(nodes: Sequence[Node]) -> set[int]:
    """The numbers that ids or positions are tested against, such as a special token's id."""
    numbers = set()
    for node in nodes:
        if node.op == "compare" and any(x.op == "input" and x.dtype not in FLOATS for x in node.operands):
            constants = [x for x in ordered(node.operands) if x.op == "constant" and not x.shape]
            numbers |= {int(x.attrs["value"]) for x in constants if x.dtype not in FLOATS}
    return numbers


class Separation:
    """Checks a graph that was traced with `count` tokens. `counters` are constants that depend on that."""

    def __init__(self, outputs: Sequence[Node], count: int, counters: Collection[Node], messages: Messages):
        self._count, self._counters, self._messages = count, counters, messages
        self._order = np.arange(count, dtype=np.int16)
        self._flows: dict[Node, _Flow] = {}
        self._results: dict[Node, list[_Flow]] = {}  # of composites
        self._known_bodies: dict[object, list[_Flow]] = {}
        self._recipes: dict[Node, int] = {}
        self._follow(outputs)

    def layout(self, node: Node) -> tuple[int, int] | None:
        """The axis that holds a result's tokens in order, and how many entries in a row each has there."""
        owners, counter, mover, _ = self._flows[node]
        if counter:
            raise error_at(counter.location, self._messages.counts)
        found = None if owners is None else find_layout(owners, self._count)
        if owners is not None and not found:
            raise error_at((mover or node).location, self._messages.mixes)
        return found

    def require_in_order(self, node: Node) -> None:
        found = self.layout(node)
        if found and node.shape[found[0]] != self._count:
            raise error_at(node.location, self._messages.mixes)

    def _follow(self, outputs: Sequence[Node]) -> None:
        for node in ordered(outputs):
            if node.op == "input" and node in self._flows:  # of a composite's body
                continue
            flows = [self._flows[operand] for operand in node.operands]
            if node.body:
                self._results[node] = self._composite(node, flows)
                self._flows[node] = self._results[node][0]
            elif node.op == "get-tuple-element":
                self._flows[node] = self._results[node.operands[0]][node.attrs["index"]]
            else:
                self._flows[node] = self._visit(node, flows)

    def _composite(self, node: Node, flows: Sequence[_Flow]) -> list[_Flow]:
        assert node.body
        if node.composite in _BY_ROW:
            return self._by_row(node, dict(zip(node.body.names, flows, strict=True)))
        key = (
            node.body,
            *(f if f.owners is None else (f.owners.shape, f.owners.tobytes(), f[1:]) for f in flows),
        )
        if key not in self._known_bodies:
            self._flows.update(zip(node.body.inputs, flows, strict=True))
            self._follow(node.body.outputs)
            self._known_bodies[key] = [self._flows[output] for output in node.body.outputs]
        return self._known_bodies[key]

    def _by_row(self, node: Node, flows: Mapping[str, _Flow]) -> list[_Flow]:
        owned = {name: flow.owners for name, flow in flows.items() if flow.owners is not None}
        is_copied = all(flows[name].is_copied for name in owned)
        mover = next((flow.mover for flow in flows.values() if flow.mover), None)
        try:
            if owned.keys() - _BY_ROW[node.composite]:
                raise Conflict
            # Where every token has the same values, it does not matter whose they are.
            distinct = [x for name, x in owned.items() if is_copied or not flows[name].is_copied]
            rows = merged(*(reduced(x, range(1, x.ndim)) for x in distinct))
        except Conflict:
            raise error_at((mover or node).location, self._messages.mixes) from None
        counter = self._counter(node, list(flows.values()))
        return [
            _Flow(with_axes(rows, 0, len(x.shape) - 1), counter, mover, is_copied) for x in node.results()
        ]

    def _visit(self, node: Node, flows: Sequence[_Flow]) -> _Flow:
        if node.op in CACHE_OPS:
            for operand in node.operands:
                self.require_in_order(operand)
            flows = []
        owned = [flow for flow in flows if flow.owners is not None]
        is_copied = node.op not in ("input", *CACHE_OPS) and all(flow.is_copied for flow in owned)
        if not is_copied and all(operand.shape == node.shape for operand in node.operands):
            flows = [_Flow(counter=flow.counter) if flow.is_copied else flow for flow in flows]
        counter = self._counter(node, flows)
        mover = next((flow.mover for flow in flows if flow.mover), None)
        arrays = [flow.owners for flow in flows]
        try:
            if node.op in ("gather", "scatter"):
                owners, by_own_rows = (self._gather if node.op == "gather" else self._scatter)(node, arrays)
                counter = self._counter(node, [flows[0], *flows[2:]]) if by_own_rows else counter
            else:
                owners = self._owners(node, arrays)
        except Conflict:
            raise error_at((mover or node).location, self._messages.mixes) from None
        if owners is None:
            counter = None if counter and self._is_same_for_all(node, counter) else counter
            if not counter and self._count in node.shape:  # each token has a copy of its own
                axis = node.shape.index(self._count)
                owners = with_axes(self._order, axis, len(node.shape) - axis - 1)
        elif mover or node.op in ("slice", "reverse", "pad", "gather"):
            mover = None if find_layout(owners, self._count) else mover or node
        return _Flow(owners, counter, mover, is_copied)

    def _counter(self, node: Node, flows: Sequence[_Flow]) -> Node | None:
        if node in self._counters or (node.op in ("iota", "constant") and self._spans_tokens(node.shape)):
            return node
        if node.op in ("slice", "pad", "concatenate") and self._fills_token_axis(node, flows):
            return node
        found = [flow.counter for flow in flows if flow.counter]
        return max(found, key=self._counters.__contains__, default=None)

    def _fills_token_axis(self, node: Node, flows: Sequence[_Flow]) -> bool:
        """Whether a node makes an axis of tokens out of entries that differ, as `table[:len(x)]` does."""
        if any(flow.owners is not None for flow in flows):
            return False
        sizes = zip(node.shape, node.operands[0].shape, strict=True)
        is_new = any(self._spans_tokens([new]) and not self._spans_tokens([old]) for new, old in sizes)
        return is_new and (node.op != "concatenate" or len(set(map(self._recipe, node.operands))) > 1)

    def _spans_tokens(self, sizes: Sequence[int]) -> bool:
        return any(size and size % self._count == 0 for size in sizes)

    def _is_same_for_all(self, node: Node, counter: Node) -> bool:
        """Whether a tensor that was made by counting only repeats one pattern for each token."""
        if counter in self._counters or (node.dtype in FLOATS and node.op != "constant"):
            return False
        nodes = ordered([node])
        if 0 in node.shape or not all(each.op in FOLDABLE and 0 not in each.shape for each in nodes):
            return False
        value = compact(folding.fold(nodes, {}))
        return self._spans_tokens(node.shape) and all(
            size % self._count
            or compact(value.reshape(*value.shape[:axis], self._count, -1)).shape[axis] == 1
            for axis, size in enumerate(value.shape)
        )

    def _owners(self, node: Node, arrays: Sequence[Array | None]) -> Array | None:
        summed = node.attrs["contracting"] if node.op == "dot" else [node.attrs.get("dimensions", [])]
        if node.op in ("dot", "reduce") and self._spans_tokens(
            [node.operands[0].shape[n] for n in summed[0]]
        ):
            raise Conflict
        if all(array is None for array in arrays) or 0 in node.shape:
            return None
        if node.op in MOVES:
            return self._move(node, arrays)
        if node.op == "reduce":
            return reduced(or_nobody(arrays[0], node.operands[0]), summed[0])
        if node.op == "dot":
            return of_dot(node, arrays)
        if node.op == "all-gather" and arrays[0] is not None and arrays[0].shape[summed[0][0]] > 1:
            raise Conflict
        return merged(*arrays)

    def _move(self, node: Node, arrays: Sequence[Array | None]) -> Array | None:
        full = [or_nobody(array, operand) for array, operand in zip(arrays, node.operands, strict=True)]
        if node.op == "concatenate":
            # Parts that hold only some of the tokens, as a loop makes them, must all be computed alike.
            parts = zip(node.operands, arrays, strict=True)
            partial = [part for part, x in parts if x is not None and len(tokens_in(x)) < self._count]
            if len({self._recipe(part) for part in partial}) > 1:
                raise Conflict
            (axis,) = node.attrs["dimensions"]
            if not partial and all(array.shape[axis] == 1 for array in full):
                return merged(*arrays)
        owners = folding.moved(node, full)
        return None if (owners == NOBODY).all() else owners

    def _recipe(self, node: Node) -> int:
        """A hash of the arithmetic behind a node, which leaves out how tokens were moved."""
        for each in ordered([node], skip=self._recipes.__contains__):
            if each not in self._recipes:
                inputs = tuple(self._recipes[operand] for operand in each.operands)
                detail = each.attrs["value"].tobytes() if each.op == "constant" else repr(each.attrs)
                picks_entries = each.op == "slice" and self._flows[each].owners is None
                unchanged = each.op in MOVES and len(set(inputs)) == 1 and not picks_entries
                self._recipes[each] = (
                    inputs[0] if unchanged else hash((each.composite or each.op, detail, inputs))
                )
        return self._recipes[node]

    def _indices(self, node: Node) -> tuple[Array, list[Array]]:
        """Some values of an index: one as ids and positions count up, and some with all tokens alike.

        What depends on the tokens' data is tried at 0 and at 1.
        """

        def is_leaf(each: Node) -> bool:
            has_floats = (
                any(x.dtype in FLOATS for x in (each, *each.operands)) if each.op in FOLDABLE else True
            )
            is_counted = each.op in FOLDABLE and self._flows[each].counter
            return bool(has_floats or each.op in ("concatenate", "gather", "reduce")) and not is_counted

        nodes = ordered([node], skip=is_leaf)
        leaves = [each for each in nodes if is_leaf(each)]
        alike = [
            {x: np.full([1] * len(x.shape), given if x.op == "input" else n, x.dtype) for x in leaves}
            for n, given in (
                (0, 0),
                (1, 1),
                (0, _FAR),
                *((0, value) for value in _compared_with_inputs(nodes)),
            )
        ]
        counting = {
            x: np.arange(x.shape[0]).astype(x.dtype) for x in leaves if x.op == "input" and len(x.shape) == 1
        }
        return folding.fold(nodes, alike[0] | counting), [folding.fold(nodes, values) for values in alike]

    def _are_evenly_spaced(self, samples: Sequence[Array]) -> bool:
        """Whether each token's index is the one before plus a fixed stride."""
        return not any(
            np.diff(index, 2, axis).any()
            for index in samples
            for axis, size in enumerate(index.shape)
            if size == self._count
        )

    def _gather(self, node: Node, arrays: Sequence[Array | None]) -> tuple[Array | None, bool]:
        """The result's owners, and whether counting served only to find each token's own rows."""
        (table, index), axis, rank = arrays, node.attrs["axis"], len(node.operands[1].shape) - 1
        chooser = with_axes(None if index is None else index[..., 0], axis, len(node.shape) - axis - rank)
        if table is None or table.shape[axis] == 1:
            return merged(
                with_axes(None if table is None else table.squeeze(axis), rank, 0, axis), chooser
            ), False
        varied, samples = self._indices(node.operands[1])
        taken = [compact(folding.gathered(node, table, each)) for each in (varied, *samples)]
        return merged(*taken, chooser), self._are_evenly_spaced(samples)

    def _scatter(self, node: Node, arrays: Sequence[Array | None]) -> tuple[Array | None, bool]:
        """The same for a scatter."""
        if all(array is None for array in arrays):
            return None, False
        index, updates = node.operands[1:]
        chooser = with_axes(None if arrays[1] is None else arrays[1][:, 0], 0, len(node.shape) - 1)
        new, before = or_nobody(merged(arrays[2], chooser), updates), or_nobody(arrays[0], node)
        shape = np.broadcast_shapes((node.shape[0], *before.shape[1:]), (1, *new.shape[1:]))
        owners = np.array(np.broadcast_to(before, shape))
        varied, samples = self._indices(index)
        for sample in (varied, *samples):
            rows = expanded(sample, 0, index.shape[0])[:, 0].clip(0, len(owners) - 1)
            owners[rows] = written = np.maximum(old := owners[rows], new)
            clash = (owners[rows] != written) | ((old != new) & (old != NOBODY) & (new != NOBODY))
            if clash.any() or len(tokens_in(written)) not in (0, self._count):
                raise Conflict
        return compact(owners), compact(written).shape[0] > 1 and self._are_evenly_spaced(samples)
