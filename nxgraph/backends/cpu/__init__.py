"""The built-in CPU kernels: C++ functions that replace composites, as XLA custom calls."""

import functools
from dataclasses import dataclass
from typing import Any

from nxgraph.backends.cpu import attention, chains, elementwise, linear, lowerings, recurrent
from nxgraph.backends.cpu.fusion import fuse
from nxgraph.graph.node import Node
from nxgraph.graph.rewriter import Rewriter
from nxgraph.native import library, thread_count

__all__ = ["Kernels", "attention", "kernels", "lowerings", "recurrent"]


def _finish(outputs: list[Node]) -> list[Node]:
    return chains.join(linear.join_tables(elementwise.absorb(outputs)))


@dataclass(frozen=True)
class Kernels:
    version: str
    isa: str  # the instruction set in use
    threads: int
    handlers: dict[str, Any]  # by custom call target

    def rewriter(self) -> Rewriter:
        return Rewriter("cpu", fuse=functools.partial(fuse, threads=self.threads), finish=_finish)


@functools.cache
def kernels() -> Kernels | None:
    """The kernels, or None if nxgraph was installed without them."""
    loaded = library()
    if loaded is None:
        return None
    return Kernels(
        version=loaded.nxgraph_sources_hash().decode(),
        isa=loaded.nxgraph_isa().decode(),
        threads=thread_count(),
        handlers={target: loaded[target] for target in lowerings.TARGETS},
    )
