"""Naming a model's tensors, so that requests can read and edit them."""

import copy

from nxgraph.errors import Error
from nxgraph.graph import dtypes
from nxgraph.graph.node import Node
from nxgraph.graph.tensor import Tensor, tensor
from nxgraph.graph.trace import current, emit, op

# A node that passes its operand on, and marks where a request's edit goes. No program holds one.
# A tensor that is still a partial sum has a mark on each of its terms, and `term` says which that is.
TAP = "tap"
WHOLE, PARTIAL, REST = "whole", "partial", "rest"


@op
def tap(name: str, x: Tensor) -> Tensor:
    """Name a tensor, so that it can be read, steered and patched. It costs nothing otherwise.

    An edit reaches every later use of `x`, whether or not that goes through the returned tensor.
    """
    trace = current()
    if not isinstance(name, str):
        raise Error(f"a tap's name is a string, not {name!r:.80}")
    if name in trace.taps:
        raise Error(f"two tensors are tapped as {name!r}: put the layer's number in the name")
    if trace.is_model and isinstance(x, Tensor) and x.dtype in dtypes.FLOATS:
        _mark(name, x)
    trace.taps[name] = copy.copy(tensor(x))  # A later tap of the same tensor must not change this one.
    return x


def _mark(name: str, x: Tensor) -> None:
    def marked(node: Node, term: str) -> Node:
        return emit(TAP, (node,), node.spec, name=name, term=term, sharding=x.sharding)

    if x.partial:
        x.partial, x.reduced = marked(x.partial, PARTIAL), x.reduced and marked(x.reduced, REST)
    elif x.node.op not in ("weight", "constant"):
        x.reduced = marked(x.node, WHOLE)
