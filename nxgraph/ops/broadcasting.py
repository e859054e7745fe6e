"""numpy's broadcasting of tensors."""

from collections.abc import Sequence

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph import primitives
from nxgraph.graph.node import Shape
from nxgraph.graph.tensor import Operand, Tensor, as_shape, tensor
from nxgraph.graph.trace import op
from nxgraph.ops import collectives


def common_shape(*tensors: Tensor) -> Shape:
    try:
        return np.broadcast_shapes(*(x.shape for x in tensors))
    except ValueError:
        raise Error(f"the shapes of {' and '.join(map(str, tensors))} do not broadcast") from None


@op
def broadcast_to(x: Operand, shape: int | Sequence[int]) -> Tensor:
    """Repeat `x` to fill `shape`, by numpy's rules of broadcasting."""
    x, shape = tensor(x), as_shape(shape)
    if x.shape == shape:
        return x
    offset = len(shape) - x.ndim
    if offset < 0 or any(size not in (1, shape[offset + axis]) for axis, size in enumerate(x.shape)):
        raise Error(f"cannot broadcast {x} to {list(shape)}")
    if x.sharding and x.sharding.partition.size != shape[offset + x.sharding.axis]:
        x = collectives.replicate(x)
    sharding = x.sharding and x.sharding.at(offset + x.sharding.axis)
    local_shape = sharding.local_shape(shape) if sharding else shape
    return Tensor(primitives.broadcast_to(x.node, local_shape), sharding)
