"""What a program costs on one device, counted from its graph."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from nxgraph.graph.node import Body, Node, ordered
from nxgraph.util.units import format_bytes

COLLECTIVES = ("all-reduce", "all-gather")


@dataclass
class Cost:
    """`flops` counts matrix products, at two per multiply-add. A composite counts as its definition."""

    flops: int = 0
    collectives: Counter[str] = field(default_factory=Counter)
    collective_bytes: int = 0

    @property
    def traffic(self) -> str:
        kinds = " + ".join(f"{count} {kind}" for kind, count in self.collectives.items())
        return f"{kinds}, {format_bytes(self.collective_bytes)}" if kinds else "none"


def cost(outputs: Sequence[Node]) -> Cost:
    @functools.cache  # every layer repeats the same composites
    def of_body(body: Body) -> Cost:
        return _count(body.outputs, of_body)

    return _count(outputs, of_body)


def _count(outputs: Sequence[Node], of_body: Callable[[Body], Cost]) -> Cost:
    total = Cost()
    for node in ordered(outputs):
        if node.body:
            inner = of_body(node.body)
            total.flops += inner.flops
            total.collectives += inner.collectives
            total.collective_bytes += inner.collective_bytes
        elif node.op == "dot":
            depth = math.prod(node.operands[0].shape[axis] for axis in node.attrs["contracting"][0])
            total.flops += 2 * depth * math.prod(node.shape)
        elif node.op in COLLECTIVES:
            total.collectives[node.op] += 1
            total.collective_bytes += node.spec.nbytes
    return total
