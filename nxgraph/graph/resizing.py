"""Giving a traced graph other sizes, without running the traced function again.

A size that varies is traced as a large prime. Every multiple of that prime in the graph then depends on it.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from nxgraph.graph.node import Body, Node, Spec, ordered


class Resizer:
    """Rebuilds graphs with `sizes[prime]` in the place of each prime."""

    def __init__(self, sizes: Mapping[int, int]) -> None:
        self._sizes = sizes
        self._specs: dict[Spec, Spec] = {}
        self._bodies: dict[Body, Body] = {}

    def size(self, size: int) -> int:
        factor = 1
        for prime, value in self._sizes.items():
            while size and size % prime == 0:
                size, factor = size // prime, factor * value
        return size * factor

    def _bound(self, bound: int) -> int:
        """Resize an integer that is either a size or the last index of an axis."""
        return self.size(bound) if self.size(bound + 1) == bound + 1 else self.size(bound + 1) - 1

    def spec(self, spec: Spec) -> Spec:
        if spec not in self._specs:
            self._specs[spec] = Spec(tuple(map(self.size, spec.shape)), spec.dtype)
        return self._specs[spec]

    def _attribute(self, value: Any) -> Any:
        """Resize a composite's attribute, which may be a size or a shape."""
        if type(value) is tuple:
            return tuple(map(self._attribute, value))
        return self.size(value) if type(value) is int else value

    def _attrs(self, node: Node) -> dict[str, Any]:
        attrs = node.attrs
        if node.body:
            return {name: self._attribute(value) for name, value in attrs.items()}
        if node.op == "slice":
            return {"bounds": [(self.size(a), self._bound(b), step) for a, b, step in attrs["bounds"]]}
        if node.op == "pad":
            return {"widths": [[self.size(n) for n in width] for width in attrs["widths"]]}
        if node.op == "constant" and not node.shape and node.dtype == np.int32:
            return {"value": np.array(self._bound(int(attrs["value"]))).astype(np.int32)}
        return attrs

    def _body(self, body: Body) -> Body:
        if body not in self._bodies:
            nodes = self.graph([*body.inputs, *body.outputs])
            count = len(body.inputs)
            self._bodies[body] = body._replace(inputs=tuple(nodes[:count]), outputs=tuple(nodes[count:]))
        return self._bodies[body]

    def graph(
        self, outputs: Sequence[Node], expand: Callable[[Node, tuple[Node, ...]], Node | None] | None = None
    ) -> list[Node]:
        """Resize a graph. `expand` sees each old node with its new operands, and may return another."""
        new: dict[Node, Node] = {}
        for node in ordered(outputs):
            operands = tuple([new[operand] for operand in node.operands])
            new[node] = (expand and expand(node, operands)) or self._node(node, operands)
        return [new[node] for node in outputs]

    def _node(self, node: Node, operands: tuple[Node, ...]) -> Node:
        if node.op == "weight":
            return node
        type = self.spec(node.type) if isinstance(node.type, Spec) else [self.spec(s) for s in node.type]
        attrs, body = self._attrs(node), node.body
        if body:
            body = body.retrace(operands, attrs) if body.retrace else self._body(body)
        return Node(node.op, operands, type, attrs, node.location, body)


def _with_bodies(outputs: Sequence[Node], seen: set[Body]) -> Iterator[Node]:
    for node in ordered(outputs):
        if node.body and node.body not in seen:
            seen.add(node.body)
            yield from _with_bodies(node.body.outputs, seen)
        yield node


def _paired(first: Sequence[Node], second: Sequence[Node]) -> dict[Node, Node] | None:
    """Match the nodes of two graphs. The result is None if their operations or their edges differ."""
    nodes, others = (list(_with_bodies(outputs, set())) for outputs in (first, second))
    if len(nodes) != len(others) or len(first) != len(second):
        return None
    pairs = dict(zip(nodes, others, strict=True))
    alike = all(a.op == b.op and tuple(pairs[x] for x in a.operands) == b.operands for a, b in pairs.items())
    return pairs if alike and [pairs[node] for node in first] == list(second) else None


def equal(first: Sequence[Node], second: Sequence[Node], *, values: bool = True) -> bool:
    """Whether two graphs are the same. Without `values`, their constants may hold different numbers."""

    def same(a: Node, b: Node) -> bool:
        if a.body:  # Function and NaN attributes never compare equal, so the bodies decide for them.
            return all(x == b.attrs.get(name) or callable(x) or x != x for name, x in a.attrs.items())
        if a.op != "constant":
            return a.attrs == b.attrs
        ours, theirs = a.attrs["value"], b.attrs["value"]
        return ours.shape == theirs.shape and (not values or ours.tobytes() == theirs.tobytes())

    pairs = _paired(first, second)
    return pairs is not None and all(a.type == b.type and same(a, b) for a, b in pairs.items())


def varying_constants(first: Sequence[Node], second: Sequence[Node]) -> set[Node]:
    """The constants of the first graph whose numbers no constant of the second graph holds."""

    def constants(outputs: Sequence[Node]) -> dict[Node, bytes]:
        nodes = (node for node in _with_bodies(outputs, set()) if node.op == "constant")
        return {node: np.unique(node.attrs["value"]).tobytes() for node in nodes}

    known = set(constants(second).values())
    return {node for node, numbers in constants(first).items() if numbers not in known}
