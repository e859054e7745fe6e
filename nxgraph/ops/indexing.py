"""numpy's indexing. A traced index is clamped into range, as one outside it fails on Neuron."""

import math
from typing import Any

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph import dtypes, primitives
from nxgraph.graph.node import Lookup
from nxgraph.graph.tensor import Operand, Tensor, axis_of, tensor
from nxgraph.graph.trace import current, op
from nxgraph.ops import collectives, elementwise, shapes
from nxgraph.ops.broadcasting import broadcast_to, common_shape


def gather(x: Tensor, indices: Tensor, axis: int) -> Tensor:
    """Like `take`, for tensors that are not split and indices that are known to be in range."""
    return Tensor(primitives.gather(x.node, indices.node, axis))


def scatter_rows(x: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """Like `scatter`, for tensors that are not split and a vector of indices that are in range."""
    return Tensor(primitives.scatter(x.node, indices.node, rows.node))


def note_lookup(index: Tensor, size: int) -> None:
    """Have the loader check that a model's ids and positions keep `index` below `size`."""
    current().lookups.append(Lookup(index.node, size, current().location))


def in_range(indices: Any, x: Tensor, axis: int) -> Tensor:
    """Check indices into an axis of `x`, wrap the negative ones, and clamp the traced ones."""
    size, index = x.shape[axis], tensor(indices)
    if index.dtype not in dtypes.INTEGERS:
        is_mask = index.dtype == dtypes.bool_
        hint = "; a mask would give a shape that depends on values: use nx.where" if is_mask else ""
        raise Error(f"cannot index {x} with {index}: indices are integers{hint}")
    if index.size and not size:
        raise Error(f"cannot index axis {axis} of {x}, which is empty")
    if index.node.op == "constant":
        values = index.node.attrs["value"].astype(np.int64)
        if values.size and not (-size <= values.min() and values.max() < size):
            raise Error(f"indices from {values.min()} to {values.max()} do not fit axis {axis} of {x}")
        return tensor(values % size)
    index = index.astype(dtypes.int32)
    note_lookup(index, size)
    return elementwise.clip(elementwise.where(index < 0, index + size, index), 0, size - 1)


@op
def take(x: Operand, indices: Any, axis: int | None = None) -> Tensor:
    """Select `indices` along `axis`, or from the flattened tensor. Traced indices are clamped into range."""
    x, axis = shapes.along(x, axis)
    index = in_range(indices, x, axis)
    if x.sharding and index.sharding:
        raise Error(
            f"the sharding is ambiguous, as both {x} and its indices {index} are split: write nx.replicate(x)"
        )
    if x.sharding and x.sharding.axis == axis:
        local_index, is_local = local_places(x, index)
        is_local = is_local.reshape(*is_local.shape, *[1] * (x.ndim - axis - 1))
        return collectives.summed(elementwise.where(is_local, gather(x.local, local_index, axis), 0)).astype(
            x.dtype
        )
    sharding = index.sharding and index.sharding.at(axis + index.sharding.axis)
    if x.sharding:
        sharding = x.sharding.at(x.sharding.axis + (index.ndim - 1) * (x.sharding.axis > axis))
    return Tensor(gather(x.local, index.local, axis).node, sharding)


def local_places(x: Tensor, index: Tensor) -> tuple[Tensor, Tensor]:
    """Map indices into the split axis to this device's shard, and say which of them the shard holds."""
    assert x.sharding
    partition = x.sharding.partition
    position = index if partition.is_contiguous else gather(tensor(partition.inverse), index, 0)
    local_index = position - collectives.shard_offset(partition)
    return elementwise.clip(local_index, 0, partition.local_size - 1), (local_index >= 0) & (
        local_index < partition.local_size
    )


@op
def take_along_axis(x: Operand, indices: Operand, axis: int = -1) -> Tensor:
    """Select along `axis` with indices for each row, such as those that `top_k` returns."""
    x = tensor(x)
    axis = axis_of(x, axis)
    index = in_range(indices, x, axis)
    sizes = [(a, b) for n, (a, b) in enumerate(zip(x.shape, index.shape, strict=False)) if n != axis]
    if index.ndim != x.ndim or any(a != b and 1 not in (a, b) for a, b in sizes):
        raise Error(f"{index} and {x} must broadcast on every axis but {axis}")
    others = [b if a == 1 else a for a, b in sizes]
    x, index = (broadcast_to(t, (*others[:axis], t.shape[axis], *others[axis:])) for t in (x, index))
    if x.sharding and x.sharding.axis == axis:
        if index.sharding:
            raise collectives.ambiguous([x, index])
        local_index, is_local = local_places(x, index)
        return collectives.summed(
            elementwise.where(is_local, _gather_along(x.local, local_index, axis), 0)
        ).astype(x.dtype)
    if index.sharding and index.sharding.axis == axis and not x.sharding:
        return Tensor(_gather_along(x, index.local, axis).node, index.sharding)
    (x, index), sharding = collectives.aligned([x, index])
    return Tensor(_gather_along(x.local, index.local, axis).node, sharding)


def _gather_along(x: Tensor, index: Tensor, axis: int) -> Tensor:
    flat = tensor(0)
    for n, size in enumerate(x.shape):
        flat = flat * size + (index if n == axis else shapes.positions(x, n))
    return gather(x.reshape(-1), flat, 0)


@op
def scatter(x: Operand, indices: Any, values: Operand) -> Tensor:
    """Return a copy of `x` after `x[indices] = values`. Of repeated indices, any one may win."""
    x = tensor(x)
    collectives.require_whole(x, [axis_of(x, 0)], "scatter into")
    index = collectives.replicate(in_range(indices, x, 0))
    rows = broadcast_to(tensor(values, x.dtype).astype(x.dtype), (*index.shape, *x.shape[1:]))
    rows = rows.reshape(index.size, *x.shape[1:])
    collectives.require_whole(rows, [0], "scatter")
    (x, rows), sharding = collectives.aligned([x, rows])
    return Tensor(scatter_rows(x.local, index.reshape(-1), rows.local).node, sharding)


def _is_integer(item: Any) -> bool:
    return isinstance(item, int | np.integer) and not isinstance(item, bool)


def _is_basic(item: Any) -> bool:
    return item is None or item is Ellipsis or isinstance(item, slice)


@op
def getitem(x: Operand, key: Any) -> Tensor:
    x = tensor(x)
    written = list(key) if isinstance(key, tuple) else [key]
    dots = [n for n, item in enumerate(written) if item is Ellipsis]
    missing = x.ndim - sum(item is not None and item is not Ellipsis for item in written)
    if missing < 0 or len(dots) > 1:
        raise Error(f"too many indices for {x}")
    at = dots[0] if dots else len(written)
    items = [*written[:at], *[slice(None)] * missing, *written[at + 1 :]]
    x = _slice(x, [item for item in items if item is not None])
    for axis in [axis for axis, item in enumerate(items) if item is None]:
        x = shapes.expand_dims(x, axis)
    picked = [axis for axis, item in enumerate(items) if not _is_basic(item)]
    if all(_is_integer(items[axis]) for axis in picked):
        return shapes.squeeze(x, picked)
    indices = [0 if _is_integer(items[axis]) else items[axis] for axis in picked]
    if len(picked) == 1:
        return take(x, indices[0], picked[0])
    # numpy leaves the indexed axes in place if they are written side by side, and else puts them first.
    written_at = [n for n, item in enumerate(written) if not _is_basic(item)]
    return _take_jointly(
        x, picked, indices, picked[0] if written_at[-1] - written_at[0] < len(written_at) else 0
    )


def _slice(x: Tensor, items: list[Any]) -> Tensor:
    """Apply the slices and integers among `items`, keeping every axis."""
    bounds, backwards = [], []
    for axis, (item, size) in enumerate(zip(items, x.shape, strict=True)):
        span = range(size)
        if _is_integer(item):
            if not -size <= item < size:
                raise Error(f"index {item} is outside axis {axis} of {x}")
            span = range(span[item], span[item] + 1)
        elif isinstance(item, slice):
            if item.step == 0 or not all(
                n is None or _is_integer(n) for n in (item.start, item.stop, item.step)
            ):
                raise Error(f"a slice of {x} needs Python integers and a step other than 0, not {item}")
            span = span[item]
        if span.step < 0:
            backwards.append(axis)
            span = span[::-1]
        bounds.append((span[0], span[-1] + 1, span.step) if span else (0, 0, 1))
    return shapes.flip(shapes.sliced(x, bounds), backwards)


def _take_jointly(x: Tensor, axes: list[int], indices: list[Any], at: int) -> Tensor:
    """Merge `axes` into one at position `at`, and take from that."""
    collectives.require_whole(x, axes, "index")
    indices = [in_range(index, x, axis) for axis, index in zip(axes, indices, strict=True)]
    common_shape(*indices)  # This raises if they do not broadcast.
    flat = tensor(0)
    for axis, index in zip(axes, indices, strict=True):
        flat = flat * x.shape[axis] + index
    others = [axis for axis in range(x.ndim) if axis not in axes]
    shape = [x.shape[axis] for axis in others]
    shape.insert(at, math.prod(x.shape[axis] for axis in axes))
    return take(x.transpose([*others[:at], *axes, *others[at:]]).reshape(shape), flat, at)
