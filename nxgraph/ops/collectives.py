"""Moving tensors between shardings, and keeping padding out of results."""

from collections.abc import Sequence

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph import dtypes, recipes
from nxgraph.graph.node import Spec
from nxgraph.graph.sharding import Layout, Sharding, Split, split
from nxgraph.graph.tensor import Operand, Tensor, axis_of, tensor
from nxgraph.graph.trace import current, emit, op
from nxgraph.ops import elementwise, indexing, shapes


def rank() -> Tensor:
    return Tensor(recipes.weight(recipes.Rank(), Spec((1,), dtypes.int32)))[0]


def first_index(layout: Layout) -> Tensor:
    """Where this device's entries start, among all devices' entries end to end."""
    return rank() * layout.local


def local_indices(layout: Layout) -> Tensor:
    """The logical index of each of this device's entries. Padding gets some index in range."""
    if layout.in_order:
        return elementwise.minimum(shapes.arange(layout.local) + first_index(layout), layout.size - 1)
    return indexing.gather(tensor(np.maximum(layout.index, 0)), rank(), 0)


def masked(x: Tensor, fill: Operand) -> Tensor:
    """This device's part, with `fill` for padding and for copies, so that each entry counts once."""
    if not x.sharding or x.sharding.layout.exact:
        return x.local
    axis, layout = x.sharding
    if layout.in_order:
        owned = shapes.arange(layout.local) + first_index(layout) < layout.size
    else:
        table = np.isin(np.arange(layout.index.size), layout.owners).reshape(layout.index.shape)
        owned = indexing.gather(tensor(table.astype(np.int32)), rank(), 0) > 0
    return elementwise.where(owned.reshape(-1, *[1] * (x.ndim - axis - 1)), x.local, fill)


def all_gather(local: Tensor, axis: int) -> Tensor:
    shape = (*local.shape[:axis], local.shape[axis] * current().tp, *local.shape[axis + 1 :])
    return Tensor(emit("all-gather", (local.node,), Spec(shape, local.dtype), dimensions=[axis]))


def summed(local: Tensor) -> Tensor:
    """The sum of every device's `local`."""
    if local.dtype in dtypes.FLOATS:
        return Tensor(local.node, partial=True)
    return all_gather(local[None], 0).sum(0).astype(local.dtype)  # Neuron all-reduces in float32


@op
def replicate(x: Operand) -> Tensor:
    """The whole of `x` on every device."""
    x = tensor(x)
    if not x.sharding:
        return Tensor(x.node)
    axis, layout = x.sharding
    gathered = all_gather(x.local, axis)
    if layout.in_order:
        return gathered[(slice(None),) * axis + (slice(layout.size),)]
    return indexing.gather(gathered, tensor(layout.owners), axis)


@op
def shard(x: Operand, axis: int, like: Split | None = None) -> Tensor:
    """`x` with `axis` divided among the devices: evenly, or `like` a result of `nx.heads`."""
    x = tensor(x)
    axis = axis_of(x, axis)
    like = like or split(x.shape[axis])
    if not isinstance(like, Split) or like.size != x.shape[axis]:
        raise Error(f"axis {axis} of {x} cannot be split like {like}")
    return resharded(x, Sharding(axis, like.layout(current().tp))) if current().tp > 1 else x


def resharded(x: Tensor, sharding: Sharding) -> Tensor:
    if x.sharding == sharding:
        return x
    whole = replicate(x)
    node = whole.node
    if node.op == "broadcast" and sharding.axis not in node.attrs["dimensions"]:
        local = Spec(sharding.local_shape(x.shape), x.dtype)
        return Tensor(emit("broadcast", node.operands, local, **node.attrs), sharding)
    return Tensor(indexing.gather(whole, local_indices(sharding.layout), sharding.axis).node, sharding)


def aligned(tensors: Sequence[Tensor]) -> tuple[list[Tensor], Sharding | None]:
    """Tensors of one rank, all split as the split ones among them are."""
    shardings = {x.sharding for x in tensors if x.sharding}
    if len(shardings) > 1:
        raise ambiguous(tensors)
    sharding = shardings.pop() if shardings else None
    return [resharded(x, sharding) if sharding else x for x in tensors], sharding


def ambiguous(tensors: Sequence[Tensor]) -> Error:
    return Error(
        f"the sharding is ambiguous, as {' and '.join(str(x) for x in tensors if x.sharding)} are split "
        "differently: write nx.replicate(x) or nx.shard(x, axis) on one of them"
    )


def require_whole(x: Tensor, axes: Sequence[int], verb: str) -> None:
    if x.sharding and x.sharding.axis in axes:
        raise Error(f"cannot {verb} {x} along its split axis: write nx.replicate(x) first")
