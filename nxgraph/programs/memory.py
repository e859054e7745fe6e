"""Refusing a model that the machine cannot hold, before the system kills the process for trying."""

import math
import weakref
from typing import Protocol

from nxgraph.errors import Error
from nxgraph.graph.recipes import Stored
from nxgraph.graph.weights import Manifest, Weights
from nxgraph.util import host
from nxgraph.util.units import format_bytes

_CACHE_SHARE = 0.9  # of what the weights leave; steps and the rest of the process need some too


class _Closable(Protocol):
    closed: bool


# Each model's engine, with the model's name. An engine holds the weights until it is closed or collected.
loaded: weakref.WeakKeyDictionary[_Closable, str] = weakref.WeakKeyDictionary()


def open_models() -> str:
    """A sentence to end an out-of-memory error with, if any model is open."""
    engines = (reference() for reference in loaded.keyrefs())
    if not (names := [repr(loaded[engine]) for engine in engines if engine and not engine.closed]):
        return ""
    return f". Models still open: {', '.join(names)}. Calling model.close() frees a model's memory"


def weight_bytes(manifest: Manifest, *, narrowest: bool = False) -> int:
    """The least that the weights take on all devices. `narrowest` is for a checkpoint not yet seen."""

    def width(stored: Stored) -> int:
        if len(stored.shape) > 1 and manifest.quantize:
            return 1
        return 2 if narrowest else Weights(manifest).matrix_dtype(stored).itemsize

    return sum(math.prod(stored.shape) * width(stored) for stored in manifest.declared.values())


def require(weights: int, cache: int, option: str) -> None:
    """Sizes are in bytes. `option` is the one that asks for this cache, such as "kv_tokens=100"."""
    if weights > (room := host.available_memory()):
        raise Error(
            f"the model's weights need {format_bytes(weights)} of memory, and {format_bytes(room)} is "
            f'available: try quantize="int8" or a smaller model{open_models()}'
        )
    require_cache(cache, cache_room(room - weights), option)


def cache_room(free: int) -> int:
    return int(free * _CACHE_SHARE)


def require_cache(cache: int, room: int, option: str) -> None:
    if cache > room:
        raise Error(
            f"{option} needs {format_bytes(cache)} of memory for the KV cache, and beside the weights "
            f"there is room for {format_bytes(room)}: lower it, or leave it out{open_models()}"
        )


def require_results(sizes: list[int]) -> None:
    """Each result is joined from its parts, so the largest is there twice for a moment."""
    if (size := sum(sizes) + max(sizes)) > (room := host.available_memory()):
        raise Error(
            f"the results need {format_bytes(size)} of memory, and {format_bytes(room)} is available"
            f"{open_models()}"
        )
