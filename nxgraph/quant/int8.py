"""int8 weights: symmetric, with one bfloat16 scale for each group of inputs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from nxgraph.graph.dtypes import Array, DType, bfloat16, float32, int8
from nxgraph.graph.node import Shape, Spec
from nxgraph.graph.recipes import derive
from nxgraph.graph.tensor import Tensor

GROUP = 32
_LARGEST = 126.9  # rounding a scale to bfloat16 may lower it by 1/256, and the largest value must still fit
_BLOCK = 2**17  # elements worked on at once: they stay in the CPU's cache, and no large temporary is made
_SAMPLED_ROWS = 2048
_LEAST_SPREAD = 1 / 256  # of the mean one, as a column may vary more in the rows that were not sampled


def _column_statistics(table: Array) -> tuple[Array, Array]:
    """Each column's mean, and its deviation relative to the others'."""
    sample = table[:: -(-len(table) // _SAMPLED_ROWS)].astype(float32)
    sample[~np.isfinite(sample)] = 0  # a broken row must not break the others
    deviations = sample.std(0)
    spreads = deviations / deviations.mean() if deviations.any() else np.ones_like(deviations)
    return sample.mean(0), np.maximum(spreads, _LEAST_SPREAD)


def _centres(table: Array) -> Array:
    return _column_statistics(table)[0]


def _spreads(table: Array) -> Array:
    return _column_statistics(table)[1]


def _blocks(matrix: Array, standardise: bool) -> Iterator[tuple[tuple[int | slice, ...], Array]]:
    """Some rows' place, and those rows as [rows, groups, GROUP]."""
    *experts, rows, columns = matrix.shape
    statistics, height = standardise and _column_statistics(matrix), -(-_BLOCK // columns)
    for expert in np.ndindex(*experts):
        for start in range(0, rows, height):
            place = (*expert, slice(start, start + height))
            # A transposed view is gathered in its own order first, and turned while it is in the cache.
            block = np.ascontiguousarray(matrix[place].copy(order="K"))
            if statistics:
                block = (block.astype(float32) - statistics[0]) / statistics[1]
            if columns % GROUP:
                block = np.pad(block, [(0, 0), (0, -columns % GROUP)])
            yield place, block.reshape(len(block), -1, GROUP)


def _scales_of(groups: Array) -> Array:
    # Magnitudes order as their bits do, with NaN on top, and numpy compares integers faster.
    integer = np.dtype(f"int{8 * groups.itemsize}")
    bits = groups.view(integer).ravel() & np.iinfo(integer).max
    largest = np.maximum.reduceat(bits, np.arange(0, bits.size, GROUP)).view(groups.dtype)
    scales: Array = (largest.astype(float32) / _LARGEST).astype(bfloat16).reshape(groups.shape[:-1])
    return scales


def _scales_shape(shape: Shape) -> Shape:
    return (*shape[:-1], -(-shape[-1] // GROUP))


def int8_scales(matrix: Array, standardise: bool = False) -> Array:
    scales = np.empty(_scales_shape(matrix.shape), bfloat16)
    for place, groups in _blocks(matrix, standardise):
        scales[place] = _scales_of(groups)
    return scales


def int8_values(matrix: Array, standardise: bool = False) -> Array:
    """Columns are padded to whole groups. A group that is not finite has a scale that is not."""
    values = np.empty((*_scales_shape(matrix.shape), GROUP), int8)
    for place, groups in _blocks(matrix, standardise):
        # A denormal scale is too coarse for its values to fit.
        scales = np.maximum(_scales_of(groups).astype(float32), np.finfo(float32).tiny)
        wide = groups.astype(float32, copy=False)
        with np.errstate(invalid="ignore"):
            wide /= scales[..., None]
            values[place] = np.rint(wide, out=wide)
    return values.reshape(*matrix.shape[:-1], -1)


def quantized(matrix: Tensor, standardise: bool = False) -> tuple[Tensor, Tensor]:
    """The values and scales that loading makes of each device's part of a weight."""
    *rows, groups = _scales_shape(matrix.node.shape)
    return (
        Tensor(derive(matrix.node, int8_values, Spec((*rows, groups * GROUP), int8), standardise)),
        Tensor(derive(matrix.node, int8_scales, Spec((*rows, groups), bfloat16), standardise)),
    )


def widened(matrix: Tensor, scales: Tensor | None, columns: int, dtype: DType) -> Tensor:
    """A matrix, quantised or not, in the type that it is multiplied in."""
    if scales is None:
        return matrix.astype(dtype)
    groups = matrix.astype(float32).reshape(*scales.shape, GROUP) * scales.astype(float32)[..., None]
    return groups.reshape(matrix.shape)[..., :columns].astype(dtype)


class Table(NamedTuple):
    """Each device's part of an embedding or a head, as `centres + spreads * (values * scales)`.

    Final hidden states have a few huge components, which would multiply the rounding of their columns.
    Those columns hardly vary over the vocabulary, so standardising makes their rounding as much smaller.
    """

    values: Tensor
    scales: Tensor
    centres: Tensor
    spreads: Tensor

    @staticmethod
    def of(matrix: Tensor) -> "Table":
        spec = Spec(matrix.node.shape[1:], float32)
        centres, spreads = (Tensor(derive(matrix.node, function, spec)) for function in (_centres, _spreads))
        return Table(*quantized(matrix, standardise=True), centres, spreads)

    def rows(self, look_up: Callable[[Tensor], Tensor]) -> Tensor:
        """In float32. `look_up` takes the wanted rows of a matrix."""
        standard = widened(look_up(self.values), look_up(self.scales), len(self.centres), float32)
        return self.centres + self.spreads * standard

    def inputs(self, x: Tensor) -> Tensor:
        """`x @ table.T` is `inputs(x) @ (values * scales).T + offsets(x)`."""
        return (x.astype(float32) * self.spreads).astype(x.dtype)

    def offsets(self, x: Tensor) -> Tensor:
        return (x.astype(float32) * self.centres).sum(-1, keepdims=True)
