"""int8 weights: symmetric, with one bfloat16 scale for each group of inputs."""

import numpy as np

from nxgraph.graph.dtypes import Array, DType, bfloat16, float32, int8
from nxgraph.graph.node import Spec
from nxgraph.graph.sources import derive
from nxgraph.graph.tensor import Tensor

GROUP = 32


def _groups(matrix: Array) -> Array:
    padded = np.pad(matrix, [(0, 0)] * (matrix.ndim - 1) + [(0, -matrix.shape[-1] % GROUP)])
    return padded.reshape(*matrix.shape[:-1], -1, GROUP).astype(float32)


def _scales_of(groups: Array) -> Array:
    # Rounding to bfloat16 may lower a scale by 1/256, and the largest value must still fit.
    scales: Array = (np.abs(groups).max(-1) / 126.9).astype(bfloat16)
    return scales


def int8_scales(matrix: Array) -> Array:
    return _scales_of(_groups(matrix))


def int8_values(matrix: Array) -> Array:
    groups = _groups(matrix)
    scales = _scales_of(groups).astype(float32)[..., None]
    groups /= np.where(scales == 0, 1, scales)
    return (
        np.rint(groups, out=groups).clip(-127, 127, out=groups).astype(int8).reshape(*matrix.shape[:-1], -1)
    )


def quantized(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The values and scales that loading makes of each device's part of a weight."""
    *rows, columns = matrix.node.shape
    groups = -(-columns // GROUP)
    return (
        Tensor(derive(matrix.node, int8_values, Spec((*rows, groups * GROUP), int8))),
        Tensor(derive(matrix.node, int8_scales, Spec((*rows, groups), bfloat16))),
    )


def widened(matrix: Tensor, scales: Tensor | None, columns: int, dtype: DType) -> Tensor:
    """A matrix, quantised or not, in the type that it is multiplied in."""
    if scales is None:
        return matrix.astype(dtype)
    groups = matrix.astype(float32).reshape(*scales.shape, GROUP) * scales.astype(float32)[..., None]
    return groups.reshape(matrix.shape)[..., :columns].astype(dtype)
