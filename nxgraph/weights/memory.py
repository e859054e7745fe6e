"""Refusing a model that the machine cannot hold, before the system kills the process for trying."""

import contextlib
import math
import re
from pathlib import Path

from nxgraph.errors import Error
from nxgraph.graph.sources import Stored
from nxgraph.graph.weights import Manifest, Weights

CACHE_SHARE = 0.9  # of what the weights leave; steps and the rest of the process need some too
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def available() -> int:
    """The bytes that this process can still take: the machine's, or fewer under a control group's limit."""
    import psutil

    return min([int(psutil.virtual_memory().available), *_room_in_groups()])


def _room_in_groups() -> list[int]:
    """Each group above ours has a limit too. A container sees its own group as the root."""
    rooms = []
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if controllers not in ("", "memory"):
            continue
        # Versions 1 and 2. Cached files are left out of what is taken, as they give way.
        limit, taken = ("memory.limit_in_bytes", "total_rss") if controllers else ("memory.max", "anon")
        own = Path(path.lstrip("/"))
        for group in (_GROUPS / controllers / name for name in (own, *own.parents)):
            with contextlib.suppress(OSError, ValueError):  # no such group here, or a limit of "max"
                most = int((group / limit).read_text())
                found = re.search(rf"^{taken} (\d+)$", (group / "memory.stat").read_text(), re.MULTILINE)
                rooms.append(max(0, most - int(found[1] if found else 0)))
    return rooms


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
