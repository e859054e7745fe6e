"""RMSNorm over each of several groups of channels."""

from nxgraph.errors import Error
from nxgraph.graph.dtypes import float32
from nxgraph.graph.sharding import reshaped
from nxgraph.graph.tensor import Operand, Tensor, axis_of
from nxgraph.graph.trace import op
from nxgraph.nn.activations import floats
from nxgraph.nn.norms import _parameter, rms_norm
from nxgraph.nn.parameters import Parameters
from nxgraph.ops.elementwise import rsqrt, where
from nxgraph.ops.indexing import take
from nxgraph.ops.shapes import arange


@op
def group_rms_norm(w: Parameters | None, x: Operand, groups: int, eps: float = 1e-6) -> Tensor:
    """Apply RMSNorm to each of `groups` equal parts of the last axis. `w["weight"]` spans all the parts."""
    x = floats(x)
    width = x.shape[axis_of(x, -1)]
    if not isinstance(groups, int) or groups < 1 or width % groups:
        raise Error(f"the last axis of {x} does not divide into {groups!r} groups")
    if groups == 1:
        return rms_norm(w, x, eps)
    shape, wide = (*x.shape[:-1], groups, width // groups), x.astype(float32)
    if not x.sharding or reshaped(x.sharding, x.shape, shape):
        y = rms_norm(None, wide.reshape(shape), eps).reshape(x.shape)
    else:  # Several devices share each group.
        group = arange(width) // shape[-1]
        sums = where(group == arange(groups)[:, None], (wide * wide)[..., None, :], 0).sum(-1)
        y = wide * take(rsqrt(sums / shape[-1] + eps), group, -1)
    weight = _parameter(w, "weight", x, "ones")
    return (y if weight is None else y * weight).astype(x.dtype)
