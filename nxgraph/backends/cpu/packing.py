"""Lays weights out in the strips that the kernels read, once, while loading."""

import contextlib
import mmap
import threading
import weakref

import numpy as np

from nxgraph.graph import dtypes
from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Node, Spec
from nxgraph.graph.recipes import derive
from nxgraph.native import library
from nxgraph.util.arithmetic import ceil_div

# As in kernels/kernels.h.
_STRIP = 32


class _Slabs:
    """Carves arrays out of large mappings, as one matrix is often smaller than a huge page.

    Huge pages read about 8% faster. A slab is unmapped when the last array in it is freed.
    """

    _SIZE, _ALIGNMENT = 64 << 20, 64

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._current: weakref.ref[mmap.mmap] | None = None
        self._used = 0

    def allocate(self, spec: Spec) -> Array:
        size = spec.nbytes
        with self._lock:
            slab = self._current() if self._current else None
            if slab is None or self._used + size > len(slab):
                slab = mmap.mmap(-1, max(size, self._SIZE), flags=mmap.MAP_PRIVATE)
                with contextlib.suppress(AttributeError, OSError):  # a system without huge pages
                    slab.madvise(mmap.MADV_HUGEPAGE)
                self._current, self._used = weakref.ref(slab), 0
            offset = self._used
            self._used += size + -size % self._ALIGNMENT
        return np.frombuffer(slab, np.uint8, size, offset).view(spec.dtype).reshape(spec.shape)


_slabs = _Slabs()


def _packed_spec(spec: Spec) -> Spec:
    *experts, outputs, depth = spec.shape
    return Spec((*experts, ceil_div(outputs, _STRIP), depth * _STRIP), spec.dtype)


def pack(matrices: Array) -> Array:
    """Copy `[..., outputs, depth]` matrices into strips. A transposed view is read in place."""
    loaded = library()
    assert loaded
    out = _slabs.allocate(_packed_spec(Spec(matrices.shape, matrices.dtype)))
    if matrices.dtype == dtypes.int8:
        matrices = np.ascontiguousarray(matrices).view(np.uint16)
    matrices = np.require(matrices, requirements="A")
    size, bfloat16 = matrices.itemsize, matrices.dtype == dtypes.bfloat16
    for index in np.ndindex(matrices.shape[:-2]):
        matrix = matrices[index]
        strides = [stride // size for stride in matrix.strides]
        loaded.nxgraph_pack(
            matrix.ctypes.data, size, bfloat16, *matrix.shape, *strides, out[index].ctypes.data
        )
    out.flags.writeable = False  # so a backend may use it without a copy
    return out


def packed(weight: Node) -> Node:
    """The weight that holds `weight` in strips."""
    return derive(weight, pack, _packed_spec(weight.spec))
