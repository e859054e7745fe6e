"""Element types and how they combine. There are no 64-bit types, because Neuron has none."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from nxgraph.errors import Error

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = npt.NDArray[Any]

bool_: DType = np.dtype(np.bool_)
int8: DType = np.dtype(np.int8)
uint8: DType = np.dtype(np.uint8)
uint16: DType = np.dtype(np.uint16)  # only for the bits of 16-bit floats in a pool
int32: DType = np.dtype(np.int32)
uint32: DType = np.dtype(np.uint32)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
float32: DType = np.dtype(np.float32)

FLOATS = (float32, bfloat16, float16)
INTEGERS = (int32, uint32, int8, uint8)
_CANONICAL = {"float64": float32, "int64": int32, "uint64": uint32, "int16": int32, "uint16": int32}


def canonical(dtype: npt.DTypeLike) -> DType:
    """Return the type that a graph uses for `dtype`, such as float32 for float64."""
    try:
        found = np.dtype(dtype)
    except TypeError:
        raise Error(f"{dtype!r} is not a dtype") from None
    if found in FLOATS or found in INTEGERS or found == bool_:
        return found
    if found.name in _CANONICAL:
        return _CANONICAL[found.name]
    raise Error(f"tensors cannot hold {found}: use bool, an integer type, float32, bfloat16 or float16")


def as_array(value: Any, dtype: DType | None = None) -> Array:
    """Convert `value` to an array of a canonical type. Integers that would overflow are an error."""
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise Error(f"cannot make an array of this {type(value).__name__}: {error}") from None
    inferred = canonical(array.dtype)
    dtype = inferred if dtype is None else dtype
    if dtype in INTEGERS and array.dtype != dtype and array.size:
        limits = np.iinfo(dtype)
        if not limits.min <= array.min().item() <= array.max().item() <= limits.max:
            raise Error(f"values from {array.min()} to {array.max()} do not fit {dtype}")
    return array.astype(dtype, copy=False)


def promote(a: DType, b: DType) -> DType | None:
    """Return the result type of arithmetic on `a` and `b`, or None if they have no common type."""
    if a == b or b == bool_:
        return a
    if a == bool_:
        return b
    if (a in FLOATS) != (b in FLOATS):
        return a if a in FLOATS else b
    return next((wide for wide in (a, b) if wide in (float32, int32) and uint32 not in (a, b)), None)


def accumulator(dtype: DType) -> DType:
    """Return the 32-bit type in which sums and products of `dtype` accumulate."""
    return float32 if dtype in FLOATS else uint32 if dtype == uint32 else int32


def limits(dtype: DType) -> tuple[Any, Any]:
    """Return the least and the greatest finite value."""
    if dtype == bool_:
        return False, True
    if dtype in FLOATS:
        greatest = float(ml_dtypes.finfo(dtype).max)  # type: ignore[no-untyped-call]
        return -greatest, greatest
    return np.iinfo(dtype).min, np.iinfo(dtype).max
