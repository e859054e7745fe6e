"""Lowerings to HLO that XLA's CPU backend runs well. They need no kernels.

Left to itself, XLA converts a whole matrix to float32 before each product, multiplies one row on one thread,
and packs the right side of a larger product on every call.
"""

from nxgraph.graph import dtypes
from nxgraph.graph.dtypes import DType, float32, int32
from nxgraph.graph.node import Operation, Spec, with_size
from nxgraph.graph.rewriter import Lowering
from nxgraph.graph.tensor import Tensor
from nxgraph.graph.trace import emit
from nxgraph.nn.linear import linear_op
from nxgraph.ops.elementwise import isnan, where
from nxgraph.ops.indexing import take_along_axis
from nxgraph.ops.reduction import top_k_op
from nxgraph.ops.shapes import concatenate, ones
from nxgraph.quant.format import Format
from nxgraph.util.arithmetic import ceil_div

_LANES = 8
# LLVM unrolls a sum of this many terms, and then vectorises over the lanes. The best come first.
_TERMS = (16, 12, 18, 14, 10, 8, 15, 13, 11, 9, 7, 6, 5, 4)
_FEW_ROWS = 2
_BLOCK = 2**21  # This many float32 weights stay in the CPU's cache between their conversion and their use.
_MOST_BLOCKS = 16  # Each one adds to the time of compiling.


def _barrier(x: Tensor) -> Tensor:
    """Hide where `x` comes from, so that XLA does not simplify across it. XLA may still fuse across it."""
    return Tensor(emit("opt-barrier", (x.node,), x.node.spec))


def _stored(x: Tensor) -> Tensor:
    """Make XLA compute `x` once. It repeats cheap operations inside their readers, but never a division."""
    return x / _barrier(ones((), float32))


def _times_row(matrix: Tensor, row: Tensor, terms: int) -> Tensor:
    """Compute `matrix @ row`. One loop reads the matrix in order, converts it and makes partial sums."""
    shape = (-1, terms, _LANES)
    sums = (matrix.reshape(len(matrix), *shape) * _stored(row.reshape(shape))).sum(2).flatten(1)
    return _barrier(sums) @ _barrier(ones(sums.shape[1], float32))  # XLA's dot is quicker than its reduce.


def _product(x: Tensor, tensors: dict[str, Tensor], format: Format) -> Tensor:
    """Compute `x @ matrix.T` in float32."""
    (rows, inputs), outputs = x.shape, len(tensors["weight"])

    def matrix(start: int, stop: int) -> Tensor:
        part = {name: tensor[start:stop] for name, tensor in tensors.items()}
        return format.dequantize(part, inputs, x.dtype).astype(float32)

    terms = next((n for n in _TERMS if inputs % (n * _LANES) == 0), None)
    if terms and rows <= _FEW_ROWS:
        return concatenate([_times_row(matrix(0, outputs), row, terms)[None] for row in x.astype(float32)])
    # The matrix goes on the left, where it is read as it is.
    columns = _barrier(x.astype(float32).T)
    height = ceil_div(outputs, min(ceil_div(outputs * inputs, _BLOCK), _MOST_BLOCKS))
    return concatenate([_barrier(matrix(n, n + height) @ columns).T for n in range(0, outputs, height)], 1)


def _linear(x: Tensor, bias: Tensor | None, dtype: DType, format: Format, **tensors: Tensor) -> Tensor | None:
    if not x.size or not tensors["weight"].size:
        return None
    y = _product(x, tensors, format)
    return (y if bias is None else y + bias).astype(dtype)


@top_k_op.lowering("cpu")
def _top_k(x: Tensor, k: int) -> tuple[Tensor, Tensor] | None:
    if not x.size:
        return None
    keys = x if x.dtype in (int32, dtypes.uint32) else x.astype(float32)
    if x.dtype in dtypes.FLOATS:  # XLA would order NaNs and zeros by their signs.
        keys = where(isnan(keys), float("nan"), where(keys == 0, 0, keys))
    shape = with_size(x.shape, x.ndim - 1, k)
    _, indices = emit("topk", (keys.node,), [Spec(shape, keys.dtype), Spec(shape, int32)], k=k).results()
    return take_along_axis(x, Tensor(indices)), Tensor(indices)


LOWERINGS: dict[Operation, Lowering] = {linear_op: _linear, top_k_op: _top_k}
