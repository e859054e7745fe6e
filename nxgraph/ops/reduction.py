"""Reductions. Over a split axis they ignore padding, and count each copied entry once."""

import math
from collections.abc import Callable

from nxgraph.errors import Error
from nxgraph.graph import dtypes, primitives
from nxgraph.graph.composite import composite
from nxgraph.graph.dtypes import FLOATS
from nxgraph.graph.sharding import PADDING
from nxgraph.graph.tensor import Axes, Operand, Tensor, axes_of, axis_of, tensor
from nxgraph.graph.trace import op
from nxgraph.ops import collectives, elementwise, shapes


def _reduce(x: Tensor, axis: Axes, keepdims: bool, opcode: str) -> Tensor:
    axes = sorted(axes_of(x, axis))
    least, greatest = (-math.inf, math.inf) if x.dtype in FLOATS else dtypes.limits(x.dtype)
    identity = {"add": 0, "multiply": 1, "maximum": least, "minimum": greatest}[opcode]
    is_extreme = opcode in ("maximum", "minimum")
    if is_extreme and 0 in (x.shape[axis] for axis in axes):
        raise Error(f"an empty axis of {x} has no {opcode}")
    across = x.sharding if x.sharding and x.sharding.axis in axes else None
    local = x.local
    if across:
        # Neuron cannot mask with infinities, but an extreme is unchanged by repeating a real entry.
        local = collectives.masked(x, shapes.slice_axis(local, 0, 1, across.axis) if is_extreme else identity)
    node = primitives.reduce(opcode, local.node, identity, axes)
    if not across:
        kept = [axis for axis in range(x.ndim) if axis not in axes]
        result = Tensor(node, x.sharding and x.sharding.at(kept.index(x.sharding.axis)))
    elif opcode == "add":
        result = collectives.summed(Tensor(node))
    else:
        each, in_use = collectives.stacked(Tensor(node)), across.partition.index[:, 0] != PADDING
        result = _reduce(each if in_use.all() else each[in_use.nonzero()[0]], 0, False, opcode)
    for axis in axes if keepdims else []:
        result = shapes.expand_dims(result, axis)
    return result


def _accumulate(x: Tensor, axis: Axes, keepdims: bool, opcode: str) -> Tensor:
    total = _reduce(x.astype(dtypes.accumulator(x.dtype)), axis, keepdims, opcode)
    return total.astype(x.dtype) if x.dtype in FLOATS else total


@op
def sum(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Add the entries along `axis`. Floats accumulate in float32."""
    return _accumulate(tensor(x), axis, keepdims, "add")


@op
def prod(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Multiply the entries along `axis`. Floats accumulate in float32."""
    return _accumulate(tensor(x), axis, keepdims, "multiply")


@op
def max(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the greatest entry along `axis`."""
    return _extreme(tensor(x), axis, keepdims, "maximum")


@op
def min(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return the least entry along `axis`."""
    return _extreme(tensor(x), axis, keepdims, "minimum")


def _extreme(x: Tensor, axis: Axes, keepdims: bool, opcode: str) -> Tensor:
    numbers = x.astype(dtypes.int32) if x.dtype == dtypes.bool_ else x
    return _reduce(numbers, axis, keepdims, opcode).astype(x.dtype)


@op
def any(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return whether any entry along `axis` is true."""
    return sum(tensor(x).astype(bool), axis, keepdims) > 0


@op
def all(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Return whether every entry along `axis` is true."""
    return ~any(~tensor(x).astype(bool), axis, keepdims)


@op
def mean(x: Operand, axis: Axes = None, keepdims: bool = False) -> Tensor:
    """Compute the mean along `axis`."""
    x = tensor(x)
    count = math.prod(x.shape[axis] for axis in axes_of(x, axis))
    average = sum(x.astype(dtypes.float32), axis, keepdims) / count
    return average.astype(x.dtype) if x.dtype in FLOATS else average


@op
def var(x: Operand, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """Compute the variance along `axis`. The divisor is the number of entries minus `ddof`."""
    x = tensor(x)
    wide, count = x.astype(dtypes.float32), math.prod(x.shape[axis] for axis in axes_of(x, axis))
    variance = sum((wide - mean(wide, axis, keepdims=True)) ** 2, axis, keepdims) / (count - ddof)
    return variance.astype(x.dtype) if x.dtype in FLOATS else variance


@op
def std(x: Operand, axis: Axes = None, keepdims: bool = False, *, ddof: int = 0) -> Tensor:
    """Compute the square root of `var`."""
    x = tensor(x)
    deviation = elementwise.sqrt(var(x.astype(dtypes.float32), axis, keepdims, ddof=ddof))
    return deviation.astype(x.dtype) if x.dtype in FLOATS else deviation


def _first_extreme(x: Tensor, axis: int | None, keepdims: bool, opcode: str) -> Tensor:
    """Find argmax or argmin in two reductions, as Neuron has no variadic reduce. A NaN wins, as in numpy."""
    if axis is None:
        return _first_extreme(x.reshape(-1), 0, False, opcode).reshape([1] * x.ndim if keepdims else [])
    axis = axis_of(x, axis)
    size, index = x.shape[axis], shapes.positions(x, axis)
    candidates = elementwise.where(x == _extreme(x, axis, True, opcode), index, size - 1)
    if x.dtype not in FLOATS:
        return min(candidates, axis, keepdims)
    return min(elementwise.where(elementwise.isnan(x), index - size, candidates), axis, keepdims) % size


@op
def argmax(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the index of the first greatest entry along `axis`, or of the first NaN."""
    return _first_extreme(tensor(x), axis, keepdims, "maximum")


@op
def argmin(x: Operand, axis: int | None = None, keepdims: bool = False) -> Tensor:
    """Return the index of the first least entry along `axis`, or of the first NaN."""
    return _first_extreme(tensor(x), axis, keepdims, "minimum")


def _running(
    x: Operand, axis: int | None, combine: Callable[[Tensor, Tensor], Tensor], identity: int
) -> Tensor:
    """Compute running sums or products, in log2(n) steps that each combine the result with a shifted copy."""
    x, axis = shapes.along(x, axis)
    collectives.require_whole(x, [axis], "accumulate")
    size, shift = x.shape[axis], 1
    total = x.astype(dtypes.accumulator(x.dtype))
    while shift < size:
        widths = [(shift if other == axis else 0, 0) for other in range(x.ndim)]
        padded = shapes.pad(total, widths, constant_values=identity)
        total = combine(total, shapes.slice_axis(padded, 0, size, axis))
        shift *= 2
    return total.astype(x.dtype) if x.dtype in FLOATS else total


@op
def cumsum(x: Operand, axis: int | None = None) -> Tensor:
    """Compute the running sums along `axis`."""
    return _running(x, axis, elementwise.add, 0)


@op
def cumprod(x: Operand, axis: int | None = None) -> Tensor:
    """Compute the running products along `axis`."""
    return _running(x, axis, elementwise.multiply, 1)


@op
def top_k(x: Operand, k: int) -> tuple[Tensor, Tensor]:
    """Return the last axis's `k` greatest entries, NaN first, and their indices. Ties keep their order."""
    x = tensor(x)
    if k not in range(1, x.shape[axis_of(x, -1)] + 1) or isinstance(k, float):
        raise Error(f"cannot take the top {k} of {x}")
    return top_k_op(x, int(k))


def _top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """Take the greatest entry `k` times, as Neuron cannot sort. The graph grows with `k`."""
    size = x.shape[-1]
    index, free = shapes.arange(size), shapes.ones(x.shape, bool)
    nan, values, indices = elementwise.isnan(x), [], []
    least = min(elementwise.where(nan, dtypes.limits(x.dtype)[1], x), -1, keepdims=True)
    for _ in range(k):
        best = max(elementwise.where(free, x, least), -1, keepdims=True)
        first = min(elementwise.where(free & (nan | (x == best)), index, size - 1), -1, keepdims=True)
        free = free & (index != first)
        values.append(best)
        indices.append(first)
    return shapes.concatenate(values, -1), shapes.concatenate(indices, -1)


top_k_op = composite(_top_k)
# Inlining it in the graph, not in the HLO, keeps the order of instructions that compiled folders have.
top_k_op.lowering("neuron")(_top_k)
