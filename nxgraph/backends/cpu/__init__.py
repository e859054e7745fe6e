"""The tuned CPU path: C++ kernels that take the place of composites, as XLA custom calls."""

import functools
from dataclasses import dataclass
from typing import Any

from nxgraph.backends.cpu import calls
from nxgraph.backends.cpu.library import library, thread_count
from nxgraph.backends.cpu.rewriting import rewrite
from nxgraph.graph.node import Node


@dataclass(frozen=True)
class Kernels:
    version: str
    isa: str  # the instruction set in use
    threads: int
    handlers: dict[str, Any]  # by custom-call target

    empty = staticmethod(calls.empty)

    def rewrite(self, outputs: list[Node], tp: int) -> list[Node]:
        return rewrite(outputs, tp, self.threads)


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
        handlers={target: loaded[target] for target in calls.TARGETS},
    )
