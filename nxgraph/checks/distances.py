"""How far one tensor is from another."""

import math

import numpy as np

from nxgraph.graph.dtypes import Array

_SPAN = 32  # tokens


def is_finite(x: Array) -> bool:
    return bool(np.isfinite(x).all())


def distance(ours: Array | None, theirs: Array, quantile: float = 1) -> float:
    """|ours - theirs| / |theirs| at the worst token, or at this quantile of the worst span of tokens."""
    if ours is None or ours.size != theirs.size or not (is_finite(ours) and is_finite(theirs)):
        return math.inf
    rows = len(ours) if ours.ndim else 1
    a, b = (x.astype(np.float32, copy=False).reshape(rows, -1) for x in (ours, theirs))
    gaps, sizes = (np.sqrt(np.einsum("ij,ij->i", x, x, dtype=np.float64)) for x in (a - b, b))
    errors = gaps / np.maximum(sizes, 1e-3 * np.median(sizes) + 1e-30)
    spans = np.array_split(errors, max(1, rows // _SPAN))
    return float(np.max([np.quantile(span, quantile) for span in spans]))
