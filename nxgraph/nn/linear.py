"""Linear layers and embeddings. A split output makes a layer column-parallel, a split input row-parallel."""

import math
from typing import Any, NamedTuple, TypeAlias, overload

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph import dtypes
from nxgraph.graph.composite import composite
from nxgraph.graph.dtypes import DType, float32
from nxgraph.graph.node import Shape
from nxgraph.graph.recipes import Derived, Source
from nxgraph.graph.sharding import Sharding, split
from nxgraph.graph.tensor import Operand, Tensor, axis_of, tensor
from nxgraph.graph.trace import op
from nxgraph.graph.weights import Size, Weights, placed, sizes_and_sharding
from nxgraph.nn.activations import floats, soft_cap
from nxgraph.nn.parameters import Parameters, given, spans, window
from nxgraph.ops import collectives, indexing
from nxgraph.ops.contraction import einsum
from nxgraph.ops.elementwise import where
from nxgraph.quant import int8 as quantize

Features: TypeAlias = Size | tuple[Size, ...]


class Output(NamedTuple):
    """The axes that a layer produces."""

    shape: Shape
    sharding: Sharding | None

    @staticmethod
    def of(features: Features) -> "Output":
        return Output(*sizes_and_sharding(features if isinstance(features, tuple) else (features,)))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rows(self) -> Sharding | None:
        """How the rows of the layer's matrix are split."""
        if not self.sharding:
            return None
        axis, partition = self.sharding
        return Sharding(
            0, partition.flattened(math.prod(self.shape[:axis]), math.prod(self.shape[axis + 1 :]))
        )

    def unflatten(self, y: Tensor, leading: Shape) -> Tensor:
        """Give each device's `y` these axes, after the `leading` ones."""
        y = y.reshape(*leading, *(self.sharding.local_shape(self.shape) if self.sharding else self.shape))
        return Tensor(y.node, self.sharding and self.sharding.at(len(leading) + self.sharding.axis))


def split_columns(x: Tensor, output: Output) -> Sharding | None:
    """How the columns of the matrix are split, if `x` is split along the axis that is summed over."""
    if x.sharding and output.sharding:
        raise Error(
            f"the sharding is ambiguous, as both {x} and the layer's output are split: write nx.replicate(x)"
        )
    return x.sharding.at(1) if x.sharding and x.sharding.axis == x.ndim - 1 else None


@composite
def _linear(x: Tensor, weight: Tensor, scales: Tensor | None, bias: Tensor | None, dtype: DType) -> Tensor:
    y = einsum("tk,nk->tn", x, quantize.widened(weight, scales, x.shape[1], x.dtype), dtype=float32)
    return (y if bias is None else y + bias).astype(dtype)


@composite
def _embedding(table: Tensor, ids: Tensor, dtype: DType) -> Tensor:
    return indexing.gather(table, ids, 0).astype(dtype)


def _rows(
    w: Parameters, name: str, shape: Shape, span: range, sharding: Sharding | None, transposed: bool
) -> Tensor:
    """The rows `span` of the matrix or the bias."""
    stored_shape = shape[::-1] if transposed else shape
    if not isinstance(w, Weights):
        whole = given(w, name, stored_shape)
        rows = (whole.T if transposed else whole)[span.start : span.stop]
        rows = rows.astype(float32) if name == "bias" else rows
        return collectives.resharded(rows, sharding) if sharding else collectives.replicate(rows)
    stored = w.declare(name, stored_shape, "zeros" if name == "bias" else "normal")
    source: Source = Derived(np.transpose, (stored,)) if transposed else stored
    dtype = float32 if name == "bias" else w.matrix_dtype(stored)
    return placed(window(source, 0, span, shape[0]), (len(span), *shape[1:]), sharding, dtype)


def _is_int8(w: Parameters) -> bool:
    return isinstance(w, Weights) and w.manifest.quantize == "int8"


def _project(
    x: Tensor, matrix: Tensor, bias: Tensor | None, output: Output, dtype: DType, int8: bool
) -> Tensor:
    weight, scales = quantize.quantized(matrix) if int8 else (matrix.local, None)
    across_devices = split_columns(x, output) is not None
    local = collectives.masked(x, 0) if across_devices else x.local
    flat = local.reshape(math.prod(local.shape[:-1]), local.shape[-1])
    if across_devices:
        y = collectives.summed(
            output.unflatten(_linear(flat, weight, scales, None, float32), local.shape[:-1])
        )
        return (y if bias is None else y + bias.reshape(output.shape)).astype(dtype)
    y = output.unflatten(
        _linear(flat, weight, scales, None if bias is None else bias.local, dtype), local.shape[:-1]
    )
    return Tensor(y.node, y.sharding or x.sharding)


@overload
def linear(
    w: Parameters, x: Operand, out: Features, *, bias: bool = ..., transposed: bool = ...
) -> Tensor: ...
@overload
def linear(
    w: Parameters, x: Operand, out: list[Any], *, bias: bool = ..., transposed: bool = ...
) -> list[Tensor]: ...
@op
def linear(
    w: Parameters, x: Operand, out: Features | list[Features], *, bias: bool = False, transposed: bool = False
) -> Tensor | list[Tensor]:
    """`x @ w["weight"].T`, plus `w["bias"]` if `bias`.

    `out` is the size or the shape that replaces the last axis, and may hold one `nx.split`. A list of them
    reads a fused tensor, and gives one result for each part. `transposed` reads a matrix stored as [in, out].
    """
    x = floats(x)
    outputs = [Output.of(features) for features in (out if isinstance(out, list) else [out])]
    shape = (sum(output.size for output in outputs), x.shape[axis_of(x, -1)])
    results = []
    for output, span in zip(outputs, spans([output.size for output in outputs]), strict=True):
        matrix = _rows(w, "weight", shape, span, split_columns(x, output) or output.rows, transposed)
        shift = _rows(w, "bias", shape[:1], span, output.rows, False) if bias else None
        results.append(_project(x, matrix, shift, output, x.dtype, _is_int8(w)))
    return results if isinstance(out, list) else results[0]


@op
def head(
    w: Parameters, x: Operand, vocabulary: int, *, bias: bool = False, cap: float | None = None
) -> Tensor:
    """Logits: a linear layer that gives float32 and is split over the vocabulary."""
    x, output = floats(x), Output.of(split(vocabulary))
    shape, span = (vocabulary, x.shape[axis_of(x, -1)]), range(vocabulary)
    matrix = _rows(w, "weight", shape, span, output.rows, False)
    shift = _rows(w, "bias", shape[:1], span, output.rows, False) if bias else None
    if not _is_int8(w):
        return soft_cap(_project(x, matrix, shift, output, float32, False), cap)
    table, flat = quantize.Table.of(matrix), x.reshape(-1, shape[1])
    local_shift = None if shift is None else shift.local
    y = _linear(table.inputs(flat), table.values, table.scales, local_shift, float32) + table.offsets(flat)
    return soft_cap(output.unflatten(y, x.shape[:-1]), cap)


@op
def embedding(w: Parameters, ids: Operand, count: Size, width: int) -> Tensor:
    """Rows of the `[count, width]` table `w["weight"]`. `nx.split(count)` divides it among the devices."""
    output, ids = Output.of(count), collectives.replicate(tensor(ids))
    table = _rows(w, "weight", (output.size, width), range(output.size), output.rows, False)
    dtype = w.manifest.dtype if isinstance(w, Weights) else table.dtype
    index = indexing.in_range(ids, table, 0).astype(dtypes.int32)
    place, mine = indexing.local_places(table, index) if table.sharding else (index, None)
    if _is_int8(w):
        rows = quantize.Table.of(table).rows(lambda part: _embedding(part, place.reshape(-1), float32))
    else:
        rows = _embedding(table.local, place.reshape(-1), dtype)
    rows = rows.astype(dtype).reshape(*ids.shape, width)
    return rows if mine is None else collectives.summed(where(mine[..., None], rows, 0))
