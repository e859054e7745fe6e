"""The built-in CPU kernels: C++ functions that replace composites, as XLA custom calls."""

import functools
from dataclasses import dataclass
from typing import Any

from nxgraph.backends.cpu import attention, lowerings
from nxgraph.backends.cpu.fusion import fuse
from nxgraph.graph.rewriter import Rewriter
from nxgraph.native import library, thread_count


@dataclass(frozen=True)
class Kernels:
    version: str
    isa: str  # the instruction set in use
    threads: int
    handlers: dict[str, Any]  # by custom call target

    def rewriter(self) -> Rewriter:
        return Rewriter("cpu", fuse=functools.partial(fuse, threads=self.threads))


@functools.cache
def kernels() -> Kernels | None:
    """The kernels, or None if nxgraph was installed without them."""
    loaded = library()
    if loaded is None:
        return None
    loaded.nxgraph_set_threads(threads := thread_count())
    return Kernels(
        version=loaded.nxgraph_sources_hash().decode(),
        isa=loaded.nxgraph_isa().decode(),
        threads=threads,
        handlers={target: loaded[target] for target in (*lowerings.TARGETS, *attention.TARGETS)},
    )
