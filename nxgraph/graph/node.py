"""The per-device graph: immutable nodes that point to their operands."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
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


class Body(NamedTuple):
    """A composite's portable definition: its outputs in terms of one input for each operand."""

    names: tuple[str, ...]
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    # Traces the definition for other operands. Only a definition that chooses its method by size has one.
    retrace: Callable[[Sequence[Node]], Body] | None = None


@dataclass(eq=False, slots=True, repr=False)
class Node:
    """One operation. `op` is an HLO opcode, "input", "weight", or a composite's name if there is a `body`."""

    op: str
    operands: tuple[Node, ...]
    type: Spec | list[Spec]
    attrs: dict[str, Any] = field(default_factory=dict)
    location: Location | None = None
    body: Body | None = None

    @property
    def spec(self) -> Spec:
        assert isinstance(self.type, Spec), f"{self.op} has several results"
        return self.type

    @property
    def shape(self) -> Shape:
        return self.spec.shape

    @property
    def dtype(self) -> DType:
        return self.spec.dtype

    @property
    def named(self) -> dict[str, Node]:
        """A composite's operands, by the names its definition gives them."""
        return dict(zip(self.body.names, self.operands, strict=True)) if self.body else {}

    def results(self) -> list[Node]:
        """Return one node per result."""
        if isinstance(self.type, Spec):
            return [self]
        return [
            Node("get-tuple-element", (self,), spec, {"index": index}, self.location)
            for index, spec in enumerate(self.type)
        ]

    def __repr__(self) -> str:
        return f"<Node {self.op} {self.type if isinstance(self.type, Spec) else '(tuple)'}>"


def converted(node: Node, dtype: DType) -> Node:
    """For rewrites, which run outside a trace: the conversion takes the node's own source line."""
    return (
        node if node.dtype == dtype else Node("convert", (node,), Spec(node.shape, dtype), {}, node.location)
    )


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


def transform(outputs: Sequence[Node], visit: Callable[[Node], Node | None]) -> list[Node]:
    """Rebuild a graph. `visit` sees each node with its new operands, and returns its replacement or None."""
    new: dict[Node, Node] = {}
    for node in ordered(outputs):
        operands = tuple(new[operand] for operand in node.operands)
        rebuilt = node if operands == node.operands else replace(node, operands=operands)
        new[node] = visit(rebuilt) or rebuilt
    return [new[node] for node in outputs]
