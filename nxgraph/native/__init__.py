"""Finds and loads the shared library that `pip install` builds from kernels/."""

import ctypes
import functools
import os
from pathlib import Path

from nxgraph.util import host
from nxgraph.util.validation import from_environment

_NAME = "libnxgraph_kernels.so"


def _path() -> Path | None:
    if override := os.environ.get("NXGRAPH_KERNELS"):  # another build, such as that of scripts/sanitize
        return Path(override)
    # An editable install gives the package two folders: the sources, and what was built.
    paths = [Path(folder, _NAME) for folder in __path__]
    return next((path for path in paths if path.exists()), None)


def thread_count() -> int:
    """The kernels' number of threads. They spin while they wait, so it stays within a container's quota."""
    if given := from_environment("NXGRAPH_THREADS", 1, 1024):
        return given
    return host.core_count()


@functools.cache
def library() -> ctypes.CDLL | None:
    path = _path()
    if path is None:
        return None
    loaded = ctypes.CDLL(str(path))
    loaded.nxgraph_isa.restype = loaded.nxgraph_sources_hash.restype = ctypes.c_char_p
    loaded.nxgraph_pack.argtypes = [ctypes.c_void_p, *[ctypes.c_int64] * 6, ctypes.c_void_p]
    loaded.nxgraph_pack.restype = None
    return loaded
