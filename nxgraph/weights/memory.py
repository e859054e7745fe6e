"""Refusing a model that the machine cannot hold, before the system kills the process for trying."""

import math

from nxgraph import control_groups
from nxgraph.errors import Error
from nxgraph.graph.sources import Stored
from nxgraph.graph.weights import Manifest, Weights

CACHE_SHARE = 0.9  # of what the weights leave; steps and the rest of the process need some too


def available() -> int:
    """The bytes that this process can still take: the machine's, or fewer under a control group's limit."""
    import psutil

    return min([int(psutil.virtual_memory().available), *control_groups.free_bytes()])


def weight_bytes(manifest: Manifest, *, narrowest: bool = False) -> int:
    """The least that the weights take on all devices. `narrowest` is for a checkpoint not yet seen."""

    def width(stored: Stored) -> int:
        if len(stored.shape) > 1 and manifest.quantize:
            return 1
        return 2 if narrowest else Weights(manifest).matrix_dtype(stored).itemsize

    return sum(math.prod(stored.shape) * width(stored) for stored in manifest.declared.values())


def require(weights: int, cache: int, kv_tokens: int | None) -> None:
    """Sizes are in bytes."""
    if weights > (room := available()):
        raise Error(
            f"the model's weights need {_gb(weights)} of memory, and {_gb(room)} is available: "
            'close other models, or try quantize="int8" or a smaller model'
        )
    if weights + cache > room:
        raise Error(
            f"kv_tokens={kv_tokens} needs {_gb(cache)} of memory beside {_gb(weights)} of weights, and "
            f"{_gb(room)} is available"
        )


def require_results(sizes: list[int]) -> None:
    """Each result is joined from its parts, so the largest is there twice for a moment."""
    if (size := sum(sizes) + max(sizes)) > (room := available()):
        raise Error(f"the results need {_gb(size)} of memory, and {_gb(room)} is available")


def _gb(size: int) -> str:
    return f"{size / 1e9:,.2f} GB"
