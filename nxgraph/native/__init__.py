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
    for text in (loaded.nxgraph_isa, loaded.nxgraph_usable_isa, loaded.nxgraph_sources_hash):
        text.restype = ctypes.c_char_p
    loaded.nxgraph_usable_isa.argtypes = [ctypes.c_size_t]
    loaded.nxgraph_set_threads(thread_count())
    return loaded
