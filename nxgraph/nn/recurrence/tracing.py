"""Tracing `cache.previous` and `cache.scan`, whose state is the user's own."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from nxgraph.errors import Error
from nxgraph.graph.loops import as_call
from nxgraph.graph.node import Node, Spec
from nxgraph.graph.sharding import Sharding
from nxgraph.graph.tensor import Operand, Tensor, placeholder, tensor
from nxgraph.graph.trace import call_back, current
from nxgraph.nn.recurrence.kinds import Kind, Previous, Scan
from nxgraph.nn.state import SNAPSHOTS, StateSpec, Windowed
from nxgraph.ops import collectives
from nxgraph.ops.shapes import zeros
from nxgraph.util.validation import whole_number


class Layer(NamedTuple):
    """One device's part of a layer, as the cache records it."""

    kind: Kind
    states: Sequence[StateSpec]
    inputs: Sequence[Node]  # with a row for each token
    fixed: Sequence[Node]  # such as weights
    out: Spec
    sharding: Sharding | None


def per_token(name: str, positions: Tensor, x: Operand) -> Tensor:
    """Check that `x` has a row for each token, and give every device all the tokens."""
    x = tensor(x)
    if not x.ndim or len(x) != len(positions):
        raise Error(f"{name} needs a row for each token of {positions}, not {x}")
    if not x.size:
        raise Error(f"{name} cannot store {x}, which has no entries")
    return collectives.replicate(x) if x.sharding and x.sharding.axis == 0 else x


def _moved(sharding: Sharding | None, by: int) -> Sharding | None:
    return sharding and sharding.at(sharding.axis + by)


def trace_previous(positions: Tensor, x: Operand, count: int) -> Layer:
    count = whole_number("the number of previous tokens", count, 1)
    x = per_token("cache.previous", positions, x)
    row = x.local.shape[1:]
    state, out = StateSpec(Windowed(count + 1), row, x.dtype), Spec((len(x), count, *row), x.dtype)
    return Layer(Previous(count), [state], [x.node], [], out, _moved(x.sharding, 1))


def _trace_step(
    step: Callable[..., Any], states: list[Tensor], inputs: list[Tensor], is_tuple: bool
) -> tuple[list[Node], Tensor, list[Tensor]]:
    """Run `step` on placeholders. Return those, its output, and its new states."""
    old = [Tensor(placeholder(x.node.spec).node, x.sharding) for x in states]
    rows = [
        Tensor(placeholder(Spec(x.local.shape[1:], x.dtype)).node, _moved(x.sharding, -1)) for x in inputs
    ]
    taps = len(current().taps)
    result = call_back(step, tuple(old) if is_tuple else old[0], *rows)
    if len(current().taps) != taps:
        raise Error("the step of cache.scan cannot call nx.tap, as it sees one token: tap the scan's result")
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[0], Tensor)):
        raise Error(f"the step of cache.scan must return (one output tensor, the new state), not {result!r}")
    new = list(result[1]) if isinstance(result[1], tuple | list) else [result[1]]
    if [getattr(x, "shape", None) for x in new] != [x.shape for x in old]:
        raise Error(f"the step of cache.scan must return a state like the initial one, {old}, not {new}")
    if [tensor(x).dtype for x in new] != [x.dtype for x in old]:
        raise Error(f"the step of cache.scan turns the state {old} into {new}: convert one with .astype")
    return [x.node for x in old + rows], result[0], [tensor(x) for x in new]


def trace_scan(positions: Tensor, step: Callable[..., Any], initial: Any, given: Sequence[Operand]) -> Layer:
    """The step becomes a call in the graph, on the initial states, rows of zeros and what it closes over."""
    if not callable(step):
        raise Error(f"cache.scan takes a function `step(state, *inputs)` first, not {step!r}")
    inputs, is_tuple = (
        [per_token("cache.scan", positions, x) for x in given],
        isinstance(initial, tuple | list),
    )
    if initial is None or isinstance(initial, dict):
        raise Error(f"the state of cache.scan is a tensor or a tuple of tensors, not {initial!r}")
    states = [tensor(x) for x in (initial if is_tuple else [initial])]
    if not states or not all(x.size for x in states):
        raise Error(f"cache.scan cannot store the state {initial!r}, which has no entries")
    placeholders, out, new = _trace_step(step, states, inputs, is_tuple)
    if [x.sharding for x in new] != [x.sharding for x in states]:  # A state is split as its inputs are.
        states = [collectives.resharded(x, y.sharding) for x, y in zip(states, new, strict=True)]
        placeholders, out, new = _trace_step(step, states, inputs, is_tuple)
    if len(positions) > 1024 and len(positions) in out.shape:
        raise Error(
            f"the step of cache.scan returns {out}, so it closes over all tokens: pass them as an input"
        )
    results = [
        out.node,
        *(collectives.resharded(y, x.sharding).node for x, y in zip(states, new, strict=True)),
    ]
    operands = [*(x.node for x in states), *(zeros(x.local.shape[1:], x.dtype).node for x in inputs)]
    return Layer(
        Scan(),
        [StateSpec(SNAPSHOTS, x.local.shape, x.dtype) for x in states],
        [x.node for x in inputs],
        as_call("scan_step", placeholders, results, operands).results(),
        Spec((len(positions), *out.local.shape), out.dtype),
        _moved(out.sharding, 1),
    )
