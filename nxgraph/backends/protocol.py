"""All that the engine knows of a backend."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, runtime_checkable

from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Spec
from nxgraph.hlo import Module, Target

# One array on each device. Its memory is freed with its last reference, or when the backend closes.
Buffer: TypeAlias = Any


@dataclass(frozen=True)
class Platform:
    """What shapes a model's programs. It needs no device, so programs can be written anywhere."""

    target: Target
    page_size: int = 16
    # Float32 arithmetic is native: it is the default compute type, and the type of the KV cache.
    float32: bool = False
    # Attention reads only live pages, so one step may mix the tokens of any sequences at no cost.
    ragged: bool = False
    # A buffer takes memory only where it is written.
    lazy_memory: bool = False
    # Buffers take the host's memory, so the KV cache starts small.
    host_memory: bool = False
    # Compiling is slow, so there are few programs and all are built at load.
    ahead_of_time: bool = False


class Executable(Protocol):
    def __call__(self, arguments: Sequence[Buffer | Array]) -> list[Buffer]:
        """Run on the module's inputs, then its weights. A numpy array goes to every device.

        An aliased input is consumed, and the output that aliases it takes its place.
        """


class Backend(Protocol):
    platform: Platform

    def compile(self, modules: Sequence[Module], *, keep: bool = True) -> list[Executable]:
        """Compile or find each module. With `keep`, use the disk cache and show progress."""

    def put(self, shards: Sequence[Array]) -> Buffer:
        """Copy one array to each device."""

    def allocate(self, spec: Spec) -> Buffer:
        """A buffer whose contents are unspecified."""

    def get(self, buffer: Buffer, rank: int = 0) -> Array:
        """One device's array, waiting for it if need be."""

    def close(self) -> None: ...


@runtime_checkable
class CopiesRows(Protocol):
    """A backend that copies a page of the KV cache without compiling a program for it."""

    def copy_row(self, buffers: Sequence[Buffer], source: int, destination: int) -> None:
        """`x[destination] = x[source]`, in place, in each buffer."""
