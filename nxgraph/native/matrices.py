"""Packing and quantising matrices in C++. kernels/matrix.h is the other side of these calls."""

import ctypes
import math
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import numpy.typing as npt

from nxgraph.native import library
from nxgraph.native.slabs import Slabs
from nxgraph.util.arithmetic import ceil_div

Array: TypeAlias = npt.NDArray[Any]

GROUP = 32  # the inputs that share a scale
_STRIP = 32
_STORAGES = ["float32", "bfloat16", "float16", "int8", "uint8"]  # by the type of "weight"; uint8 holds int4
_slabs = Slabs()


class _Strided(ctypes.Structure):
    _fields_ = (("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3))


class _Shape(ctypes.Structure):
    """The fields that packed and unpacked matrices begin with."""

    _fields_ = tuple((name, ctypes.c_int64) for name in ("storage", "experts", "outputs", "inputs"))


class _Unpacked(_Shape):
    _fields_ = (
        *((name, _Strided) for name in ("weight", "scales")),
        *((name, ctypes.c_void_p) for name in ("means", "deviations")),
    )


def _describe(tensors: tuple[Array, ...], inputs: int) -> _Unpacked:
    """`tensors` are those of a format in quant/, in its order, with or without an axis of experts."""
    *experts, outputs, _ = tensors[0].shape
    strided = [_Strided(x.ctypes.data, (0, *x.strides)[-3:]) for x in tensors[:2]]
    shape = (_STORAGES.index(tensors[0].dtype.name), math.prod(experts), outputs, inputs)
    return _Unpacked(*shape, *strided, *(x.ctypes.data for x in tensors[2:]))


def _call(name: str, *arguments: Array | _Unpacked | None, alone: bool) -> None:
    loaded = library()
    assert loaded
    pointers = [
        ctypes.c_void_p(x.ctypes.data) if isinstance(x, np.ndarray) else x and ctypes.byref(x)
        for x in arguments
    ]
    loaded[f"nxgraph_{name}"](*pointers, ctypes.c_bool(alone))


def pack(
    tensors: tuple[Array, ...],
    inputs: int,
    *,
    exact: Array | None = None,
    slabs: Slabs = _slabs,
    alone: bool = False,
) -> Array:
    """Copy a matrix's tensors into the bytes that the kernels read. A transposed view is read in place.

    `exact` is the packed matrix that this one approximates. With `alone`, this uses only the calling thread.
    """
    matrix = _describe(tensors, inputs)
    offsets = np.empty(matrix.experts * ceil_div(matrix.outputs, _STRIP) + 1, np.int64)
    _call("measure", matrix, offsets, alone=alone)
    packed = slabs.allocate(int(offsets[-1]))
    _call("pack", matrix, offsets, exact, packed, alone=alone)
    return packed


def int4_tensors(shape: tuple[int, ...]) -> dict[str, tuple[tuple[int, ...], np.dtype[Any]]]:
    """The shape and type of each tensor that holds a matrix of [..., outputs, inputs] in int4."""
    *experts, outputs, inputs = shape
    groups, per_input = ceil_div(inputs, GROUP), ((*experts, inputs), np.dtype(np.float32))
    return {
        "weight": ((*experts, outputs, groups * GROUP // 2), np.dtype(np.uint8)),
        "scales": ((*experts, outputs, groups), np.dtype(ml_dtypes.bfloat16)),
        "means": per_input,
        "deviations": per_input,
    }


def shape_of(packed: Array) -> tuple[int, int, int]:
    """The experts, outputs and inputs of a packed matrix."""
    matrix = _Shape.from_address(packed.ctypes.data)
    return matrix.experts, matrix.outputs, matrix.inputs


def is_int4(packed: Array) -> bool:
    return bool(_Shape.from_address(packed.ctypes.data).storage == _STORAGES.index("uint8"))


def quantize(packed: Array, *, alone: bool = False) -> tuple[Array, ...]:
    """Round a packed matrix to int4. Each tensor has an axis of experts."""
    shape = shape_of(packed)
    tensors = tuple(np.empty(*spec) for spec in int4_tensors(shape).values())
    _call("quantize", packed, _describe(tensors, shape[-1]), alone=alone)
    return tensors
