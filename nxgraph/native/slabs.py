"""Memory for packed weights. Huge pages read about 8% faster, and one matrix is often smaller than one."""

import contextlib
import mmap
import threading
import weakref

import numpy as np
import numpy.typing as npt


class Slabs:
    """Carves arrays out of large mappings. A slab is unmapped when the last array in it is freed."""

    _ALIGNMENT = 64

    def __init__(self, size: int = 64 << 20) -> None:
        """With a `size` of 0, each array has a mapping of its own."""
        self._size = size
        self._lock = threading.Lock()
        self._current: weakref.ref[mmap.mmap] | None = None
        self._used = 0

    def allocate(self, size: int) -> npt.NDArray[np.uint8]:
        with self._lock:
            slab = self._current() if self._current else None
            if slab is None or self._used + size > len(slab):
                slab = mmap.mmap(-1, max(size, self._size), flags=mmap.MAP_PRIVATE)
                with contextlib.suppress(AttributeError, OSError):  # a system without huge pages
                    slab.madvise(mmap.MADV_HUGEPAGE)
                self._current, self._used = weakref.ref(slab), 0
            offset = self._used
            self._used += size + -size % self._ALIGNMENT
        return np.frombuffer(slab, np.uint8, size, offset)
