"""The per-device graph: immutable nodes that point to their operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from nxgraph.graph.dtypes import DType

Shape: TypeAlias = tuple[int, ...]
Location: TypeAlias = tuple[str, int]


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    """Return `shape` with the size of one axis replaced."""
    return (*shape[:axis], size, *shape[axis + 1 :])


class Spec(NamedTuple):
    """The type of an array on one device."""

    shape: Shape
    dtype: DType

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __str__(self) -> str:
        return f"{self.dtype}{list(self.shape)}"


def total_bytes(specs: Iterable[Spec]) -> int:
    return sum(spec.nbytes for spec in specs)


class Operation:
    """The identity of a composite, and its lowering for each platform. The name is only for display."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.lowerings: dict[str, Callable[..., Any]] = {}


# A composite whose body repeats while its first input is less than its second. graph/loops.py makes it.
LOOP = Operation("loop")


class Lookup(NamedTuple):
    """A traced index, before it is clamped into an axis of `size` entries."""

    indices: Node
    size: int
    location: Location | None


class Body(NamedTuple):
    """A composite's definition, traced: its outputs in terms of one input per operand."""

    composite: Operation
    names: tuple[str, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    returns_tuple: bool
    # Traces the definition for given operands and attributes. Only `by_size` and deferred bodies have this.
    retrace: Callable[[Sequence[Node], dict[str, Any]], Body] | None = None
    lookups: tuple[Lookup, ...] = ()  # with indices that are computed from `inputs`


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One operation. `op` is an HLO opcode, "input", "weight", or "composite" if there is a `body`."""

    op: str
    operands: tuple[Node, ...]
    type: Spec | list[Spec]
    attrs: dict[str, Any] = field(default_factory=dict)
    location: Location | None = None
    body: Body | None = None

    @property
    def spec(self) -> Spec:
        assert isinstance(self.type, Spec), f"{self.name} has several results"
        return self.type

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def composite(self) -> Operation | None:
        return self.body.composite if self.body else None

    @property
    def name(self) -> str:
        """The node's name in messages and diagrams."""
        return self.body.composite.name if self.body else self.op

    @property
    def named(self) -> dict[str, Node]:
        """A composite's operands, by the names its definition gives them."""
        return dict(zip(self.body.names, self.operands, strict=True)) if self.body else {}

    def with_operands(self, operands: tuple[Node, ...]) -> Node:
        return Node(self.op, operands, self.type, self.attrs, self.location, self.body)

    def results(self) -> list[Node]:
        """Return one node per result."""
        if isinstance(self.type, Spec):
            return [self]
        return [
            Node("get-tuple-element", (self,), spec, {"index": index}, self.location)
            for index, spec in enumerate(self.type)
        ]

    def __repr__(self) -> str:
        return f"<Node {self.name} {self.type if isinstance(self.type, Spec) else '(tuple)'}>"


def ordered(outputs: Iterable[Node], skip: Callable[[Node], bool] | None = None) -> list[Node]:
    """Sort the graph topologically, operands first. The walk does not go past a node that `skip` accepts."""
    # This is not recursive, because a deep model would overflow Python's stack.
    order: list[Node] = []
    seen: set[Node] = set()
    stack = [(node, False) for node in reversed(list(outputs))]
    while stack:
        node, ready = stack.pop()
        if ready:
            order.append(node)
        elif node not in seen:
            seen.add(node)
            stack.append((node, True))
            if not (skip and skip(node)):
                stack.extend([(operand, False) for operand in reversed(node.operands)])
    return order


def transform(
    outputs: Sequence[Node], visit: Callable[[Node], Node | list[Node] | None], keep: Iterable[Node] = ()
) -> list[Node]:
    """Rebuild a graph, apart from the nodes to `keep` and all that they need.

    `visit` sees each node with its new operands. It returns a replacement, one for each result, or None.
    """
    new: dict[Node, Any] = {node: node for node in keep}
    for node in ordered(outputs, new.__contains__ if new else None):
        if node in new:
            continue
        operands = tuple([new[operand] for operand in node.operands])
        if node.op == "get-tuple-element" and isinstance(operands[0], list):
            new[node] = operands[0][node.attrs["index"]]
            continue
        rebuilt = node if operands == node.operands else node.with_operands(operands)
        new[node] = visit(rebuilt) or rebuilt
    return [new[node] for node in outputs]
