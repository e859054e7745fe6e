"""Loops in the graph, and functions that a loop can call. Users' code never holds a loop."""

from collections.abc import Callable, Sequence

from nxgraph.graph import primitives
from nxgraph.graph.node import LOOP, Body, Node, Operation, ordered, transform
from nxgraph.graph.tensor import Tensor, placeholder
from nxgraph.graph.trace import current, emit

Tensors = Sequence[Tensor]


def _call(
    operation: Operation, inputs: Sequence[Node], outputs: Sequence[Node], operands: Sequence[Node]
) -> Node:
    body = Body(operation, tuple(map(str, range(len(inputs)))), tuple(inputs), tuple(outputs), True)
    return Node("composite", tuple(operands), [x.spec for x in outputs], {}, current().location, body)


def loop(
    body: Callable[[Tensor, Tensors, Tensors], tuple[Tensor, Tensors]],
    start: Tensor,
    stop: Tensor,
    carried: Tensors,
    fixed: Tensors,
) -> list[Tensor]:
    """Run `index, carried = body(index, carried, fixed)` while `index < stop`, and return `carried`.

    The body may use no tensor but its arguments.
    """
    operands = [x.node for x in (start, stop, *carried, *fixed)]
    index, limit, *rest = inputs = [placeholder(node.spec) for node in operands]
    own = rest[len(carried) :]
    following, results = body(index, rest[: len(carried)], own)
    outputs = [x.node for x in (following, limit, *results, *own)]
    node = _call(LOOP, [x.node for x in inputs], outputs, operands)
    return [Tensor(result) for result in node.results()[2 : 2 + len(carried)]]


def with_row(x: Tensor, index: Tensor, row: Tensor) -> Tensor:
    """`x` after `x[index] = row`. In a loop, XLA does this in place."""
    update, zero = primitives.reshape(row.node, (1, *row.shape)), primitives.constant(0)
    return Tensor(emit("dynamic-update-slice", (x.node, update, index.node, *[zero] * row.ndim), x.node.spec))


def as_call(name: str, inputs: Sequence[Node], outputs: Sequence[Node], operands: Sequence[Node]) -> Node:
    """Make the graph from `inputs` to `outputs` a function, and call it on `operands`.

    Whatever else that graph reads, such as a weight, becomes a further operand.
    """
    nodes, inner, constant = ordered(outputs), set(inputs), set[Node]()
    for node in nodes:
        if any(x in inner for x in node.operands):
            inner.add(node)
        elif node.op in ("constant", "iota", "broadcast") and all(x in constant for x in node.operands):
            constant.add(node)
    read = [*(x for node in nodes if node in inner for x in node.operands), *outputs]
    captured = {x: primitives.parameter(x.spec) for x in read if x not in inner and x not in constant}
    rebuilt = transform(
        outputs,
        lambda node: node.with_operands(tuple([captured.get(x, x) for x in node.operands])),
        [*inputs, *captured],
    )
    results = [captured.get(x, x) for x in rebuilt]
    return _call(Operation(name), [*inputs, *captured.values()], results, [*operands, *captured])
