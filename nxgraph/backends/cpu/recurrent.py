"""Recurrent layers on the CPU kernels."""

from nxgraph.backends.cpu.calls import TYPES, chain_kernel, has_kernel_for, operand, rounded
from nxgraph.backends.cpu.linear import ACTIVATIONS
from nxgraph.graph.dtypes import float32
from nxgraph.graph.node import Spec
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.recurrence.kinds import NORM_EPS, BuiltIn, Convolution
from nxgraph.nn.recurrence.slots import recurrent_op


@recurrent_op.lowering("cpu")
def _recurrent(
    pool: Tensor, sources: Tensor, destinations: Tensor, ends: Tensor, kind: BuiltIn, **named: Tensor
) -> tuple[Tensor, Tensor] | None:
    if not has_kernel_for(pool):
        return None
    operands, like = [operand(x) for x in named.values()], list(named.values())[kind.like]
    numbers: list[float]
    if isinstance(kind, Convolution):
        if kind.activation and kind.activation not in ACTIVATIONS:
            return None
        name, numbers = "convolution", [ACTIVATIONS.get(kind.activation or "", 0)]
        operands += [operand(None)] * (3 - len(operands))  # the bias
    else:
        name, numbers = "linear_attention", [kind.delta, kind.normalize, kind.scale, NORM_EPS]
    operands, types = (
        [pool, sources, destinations, ends, *operands],
        [Spec(like.shape, float32), pool.node.spec],
    )
    out, pool = chain_kernel(name, [TYPES[like.dtype], *numbers], operands, types, {1: 0})
    return rounded(out, like.dtype), pool
