"""Operations that make tensors, or move entries without computing on them."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from nxgraph.errors import Error
from nxgraph.graph import dtypes, primitives
from nxgraph.graph.node import Shape, with_size
from nxgraph.graph.sharding import Sharding, reshaped
from nxgraph.graph.tensor import Axes, Operand, Tensor, as_shape, axes_of, axis_of, tensor
from nxgraph.graph.trace import op
from nxgraph.ops import collectives, elementwise
from nxgraph.ops.broadcasting import broadcast_to


def _reshape(x: Tensor, shape: Shape, sharding: Sharding | None) -> Tensor:
    return Tensor(primitives.reshape(x.node, sharding.local_shape(shape) if sharding else shape), sharding)


def along(x: Operand, axis: int | None) -> tuple[Tensor, int]:
    """Return the tensor and the axis to work along. With no axis it is flattened, as in numpy."""
    x = tensor(x)
    return (reshape(x, -1), 0) if axis is None else (x, axis_of(x, axis))


def positions(x: Tensor, axis: int) -> Tensor:
    """Return each entry's index along `axis`, in a shape that broadcasts with `x`."""
    return arange(x.shape[axis]).reshape(x.shape[axis], *[1] * (x.ndim - axis - 1))


@op
def asarray(x: Any, dtype: npt.DTypeLike | None = None) -> Tensor:
    """Make a tensor from an array, a list or a number."""
    return tensor(x) if dtype is None else tensor(x, dtypes.canonical(dtype)).astype(dtype)


@op
def full(shape: int | Sequence[int], fill_value: Operand, dtype: npt.DTypeLike | None = None) -> Tensor:
    """Make a tensor that holds `fill_value` everywhere."""
    return broadcast_to(asarray(fill_value, dtype), shape)


def zeros(shape: int | Sequence[int], dtype: npt.DTypeLike = "float32") -> Tensor:
    """Make a tensor of zeros."""
    return full(shape, 0, dtype)


def ones(shape: int | Sequence[int], dtype: npt.DTypeLike = "float32") -> Tensor:
    """Make a tensor of ones."""
    return full(shape, 1, dtype)


@op
def full_like(x: Operand, fill_value: Operand, dtype: npt.DTypeLike | None = None) -> Tensor:
    """Make a tensor of `fill_value` with the shape, sharding and, by default, type of `x`."""
    x = tensor(x)
    filled = full(x.shape, fill_value, x.dtype if dtype is None else dtype)
    return collectives.resharded(filled, x.sharding) if x.sharding else filled


def zeros_like(x: Operand, dtype: npt.DTypeLike | None = None) -> Tensor:
    """Call `full_like` with 0."""
    return full_like(x, 0, dtype)


def ones_like(x: Operand, dtype: npt.DTypeLike | None = None) -> Tensor:
    """Call `full_like` with 1."""
    return full_like(x, 1, dtype)


@op
def arange(start: int, stop: int | None = None, step: int = 1, dtype: npt.DTypeLike = "int32") -> Tensor:
    """Make a vector of the integers in `range(start, stop, step)`, or in `range(start)`."""
    if not step or not all(isinstance(value, int | np.integer) for value in (start, stop or 0, step)):
        raise Error(f"arange takes Python integers and a step other than 0, not {(start, stop, step)}")
    values = range(start) if stop is None else range(start, stop)
    values = range(values.start, values.stop, step)
    count = Tensor(primitives.iota(len(values)))
    return (count if (values.start, step) == (0, 1) else count * step + values.start).astype(dtype)


@op
def eye(N: int, M: int | None = None, k: int = 0, dtype: npt.DTypeLike = "float32") -> Tensor:
    """Make a matrix of `N` rows and `M` columns, with ones on the diagonal `k` places above the main one."""
    rows, columns = as_shape((N, N if M is None else M))
    return (arange(columns) - expand_dims(arange(rows), 1) == k).astype(dtype)


@op
def one_hot(x: Operand, num_classes: int, *, dtype: npt.DTypeLike = "float32", axis: int = -1) -> Tensor:
    """Add an axis that is 1 at each index in `x`. An index out of range gives zeros, as in JAX."""
    x = tensor(x)
    if x.dtype not in dtypes.INTEGERS or not isinstance(num_classes, int | np.integer) or num_classes < 0:
        raise Error(f"one_hot takes integers and a number of classes, not {x} and {num_classes!r}")
    axis = axis_of(x, axis, extra=1)
    classes = arange(num_classes).reshape(num_classes, *[1] * (x.ndim - axis))
    return (expand_dims(x.astype(dtypes.int32), axis) == classes).astype(dtype)


@op
def reshape(x: Operand, shape: int | Sequence[int]) -> Tensor:
    """Give the entries a new shape, in which one size may be -1."""
    x, asked = tensor(x), as_shape(shape, min_size=-1)
    known = math.prod(size for size in asked if size != -1)
    shape = tuple(x.size // max(known, 1) if size == -1 else size for size in asked)
    if math.prod(shape) != x.size or asked.count(-1) > (1 if known else 0):
        raise Error(f"cannot reshape {x} to {list(asked)}")
    if shape == x.shape:
        return x
    if not x.size:
        return zeros(shape, x.dtype)
    sharding = x.sharding and reshaped(x.sharding, x.shape, shape)
    if x.sharding and not sharding:
        raise Error(f"reshaping {x} to {list(shape)} cuts across the split: reshape nx.replicate(x) instead")
    return _reshape(x, shape, sharding)


@op
def expand_dims(x: Operand, axis: int) -> Tensor:
    """Insert an axis of size 1."""
    x = tensor(x)
    axis = axis_of(x, axis, extra=1)
    sharding = x.sharding and x.sharding.at(x.sharding.axis + (axis <= x.sharding.axis))
    return _reshape(x, (*x.shape[:axis], 1, *x.shape[axis:]), sharding)


@op
def squeeze(x: Operand, axis: Axes = None) -> Tensor:
    """Remove axes of size 1: those in `axis`, or all of them."""
    x = tensor(x)
    dropped = [axis for axis, size in enumerate(x.shape) if size == 1] if axis is None else axes_of(x, axis)
    if any(x.shape[axis] != 1 for axis in dropped):
        raise Error(f"cannot squeeze axis {axis} of {x}: its size is not 1")
    if not dropped:
        return x
    if x.sharding and x.sharding.axis in dropped:
        x = collectives.replicate(x)
    kept = [axis for axis in range(x.ndim) if axis not in dropped]
    sharding = x.sharding and x.sharding.at(kept.index(x.sharding.axis))
    return _reshape(x, tuple(x.shape[axis] for axis in kept), sharding)


@op
def transpose(x: Operand, axes: Axes = None) -> Tensor:
    """Put the axes in the order `axes`, or reverse them."""
    x = tensor(x)
    order = list(range(x.ndim))[::-1] if axes is None else axes_of(x, axes)
    if len(order) != x.ndim:
        raise Error(f"{axes} is not an order of the axes of {x}")
    if order == sorted(order):
        return x
    sharding = x.sharding and x.sharding.at(order.index(x.sharding.axis))
    return Tensor(primitives.transpose(x.node, order), sharding)


@op
def swapaxes(x: Operand, axis1: int, axis2: int) -> Tensor:
    """Exchange two axes."""
    x = tensor(x)
    a, b = axis_of(x, axis1), axis_of(x, axis2)
    return transpose(x, [{a: b, b: a}.get(axis, axis) for axis in range(x.ndim)])


@op
def moveaxis(x: Operand, source: int, destination: int) -> Tensor:
    """Move one axis to another place."""
    x = tensor(x)
    order = list(range(x.ndim))
    order.insert(axis_of(x, destination), order.pop(axis_of(x, source)))
    return transpose(x, order)


@op
def flip(x: Operand, axis: Axes = None) -> Tensor:
    """Reverse the entries along `axis`, or along every axis."""
    x = tensor(x)
    axes = axes_of(x, axis)
    collectives.require_whole(x, axes, "flip")
    return Tensor(primitives.reverse(x.node, axes), x.sharding) if axes else x


def sliced(x: Tensor, bounds: Sequence[tuple[int, int, int]]) -> Tensor:
    """Slice each axis by its (start, stop, step). The bounds must be in range and the steps positive."""
    shape = tuple(len(range(*bound)) for bound in bounds)
    if shape == x.shape:
        return x
    collectives.require_whole(x, [axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]], "slice")
    local = [
        (0, n, 1) if new == old else bound
        for bound, new, old, n in zip(bounds, shape, x.shape, x.node.shape, strict=True)
    ]
    return Tensor(primitives.slice(x.node, local), x.sharding)


def slice_axis(x: Tensor, start: int, stop: int, axis: int) -> Tensor:
    if stop - start == x.shape[axis]:
        return x
    collectives.require_whole(x, [axis], "slice")
    return Tensor(primitives.slice_in_dim(x.node, start, stop, axis), x.sharding)


@op
def concatenate(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have."""
    if not len(tensors):
        raise Error("concatenate needs at least one tensor")
    parts = elementwise.promoted(*tensors)
    axis = axis_of(parts[0], axis)
    if len({(part.ndim, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}) > 1:
        raise Error(f"cannot concatenate {parts} along axis {axis}: the other axes differ")
    for part in parts:
        collectives.require_whole(part, [axis], "concatenate")
    parts, sharding = collectives.aligned(parts)
    return Tensor(primitives.concatenate([part.node for part in parts], axis), sharding)


@op
def stack(tensors: Sequence[Operand], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis."""
    parts = elementwise.promoted(*tensors)
    if len({part.shape for part in parts}) != 1:
        raise Error(f"stack needs tensors of one shape, not {parts}")
    return concatenate([expand_dims(part, axis) for part in parts], axis)


@op
def chunk(x: Operand, parts: int, axis: int = -1) -> list[Tensor]:
    """Cut an axis into equal parts, as numpy's `split` does."""
    x = tensor(x)
    axis = axis_of(x, axis)
    if not isinstance(parts, int | np.integer) or parts < 1 or x.shape[axis] % parts:
        raise Error(f"axis {axis} of {x} does not divide into {parts} parts")
    size = x.shape[axis] // parts
    return [slice_axis(x, part * size, (part + 1) * size, axis) for part in range(parts)]


def _integers(values: int | Sequence[int]) -> list[int] | None:
    """Return one Python integer or several as a list, and anything else as None."""
    items = values if isinstance(values, Sequence) else [values]
    return [int(n) for n in items] if all(isinstance(n, int | np.integer) for n in items) else None


@op
def roll(x: Operand, shift: int | Sequence[int], axis: Axes = None) -> Tensor:
    """Shift the entries by Python integers. Those that leave one end enter at the other."""
    x, shifts = tensor(x), _integers(shift)
    if shifts is None:
        raise Error(f"roll shifts by Python integers, not {shift!r}: for a traced shift, use nx.take")
    if axis is None:
        return reshape(roll(reshape(x, -1), shifts, 0), x.shape)
    axes = [axis_of(x, each) for each in (axis if isinstance(axis, Sequence) else [axis])]
    if len(shifts) != len(axes) and 1 not in (len(shifts), len(axes)):
        raise Error(f"cannot roll {x} by {shift} along {axis}: give one shift, or one for each axis")
    for count, each in np.broadcast(shifts, axes):
        size = x.shape[each]
        if cut := -int(count) % max(size, 1):
            collectives.require_whole(x, [each], "roll")
            x = concatenate([slice_axis(x, cut, size, int(each)), slice_axis(x, 0, cut, int(each))], each)
    return x


def _copied(x: Tensor, count: int, axis: int, *, each_entry: bool) -> Tensor:
    """Make an axis `count` times as long, by repeating each entry or else the whole axis."""
    new_axis = axis + each_entry
    spread = expand_dims(x, new_axis)
    copies = broadcast_to(spread, with_size(spread.shape, new_axis, count))
    return reshape(copies, with_size(x.shape, axis, x.shape[axis] * count))


@op
def repeat(x: Operand, repeats: int, axis: int | None = None) -> Tensor:
    """Repeat each entry along `axis`, or of the flattened tensor. `repeats` is one integer."""
    x, axis = along(x, axis)
    if not isinstance(repeats, int | np.integer) or repeats < 0:
        raise Error(f"cannot repeat {x} {repeats!r} times")
    return _copied(x, repeats, axis, each_entry=True)


@op
def tile(x: Operand, reps: int | Sequence[int]) -> Tensor:
    """Repeat the whole tensor `reps` times along each axis."""
    x, counts = tensor(x), _integers(reps)
    if counts is None or any(count < 0 for count in counts):
        raise Error(f"cannot tile {x} {reps!r} times")
    while x.ndim < len(counts):
        x = expand_dims(x, 0)
    for axis, count in enumerate(counts, x.ndim - len(counts)):
        x = x if count == 1 else _copied(x, count, axis, each_entry=False)
    return x


@op
def pad(x: Operand, pad_width: npt.ArrayLike, *, constant_values: Operand = 0) -> Tensor:
    """Add `(before, after)` entries to each axis."""
    x = tensor(x)
    given, value = dtypes.as_array(pad_width), tensor(constant_values, x.dtype).astype(x.dtype)
    fits = given.shape in ((), (1,), (2,), (1, 2), (x.ndim, 2))
    if not fits or given.dtype not in dtypes.INTEGERS or (given < 0).any() or value.ndim:
        raise Error(
            f"padding {x} takes one value and, for each axis, a (before, after) pair of whole numbers, "
            f"not {value} and {pad_width!r}"
        )
    widths = np.broadcast_to(given, (x.ndim, 2)).tolist()
    collectives.require_whole(x, [axis for axis, width in enumerate(widths) if any(width)], "pad")
    if not given.any():
        return x
    return Tensor(primitives.pad(x.node, value.node, widths), x.sharding)


def _diagonals(x: Tensor) -> Tensor:
    if x.ndim < 2:
        raise Error(f"{x} has no triangle, as it is not a matrix")
    return arange(x.shape[-1]) - expand_dims(arange(x.shape[-2]), 1)


@op
def tril(x: Operand, k: int = 0) -> Tensor:
    """Zero the entries above the diagonal that is `k` places above the main one."""
    return elementwise.where(_diagonals(tensor(x)) <= k, x, False)


@op
def triu(x: Operand, k: int = 0) -> Tensor:
    """Zero the entries below the diagonal that is `k` places above the main one."""
    return elementwise.where(_diagonals(tensor(x)) >= k, x, False)
