"""The limits that Linux puts on this process, as in a container."""

import contextlib
import math
import re
from collections.abc import Iterator
from pathlib import Path

_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def _groups(controller: str) -> Iterator[tuple[Path, bool]]:
    """Our cgroup and its ancestors, and whether each is v1. A container sees its own as the root."""
    for line in _OWN_GROUPS.read_text().splitlines() if _OWN_GROUPS.exists() else []:
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            own = Path(path.lstrip("/"))
            yield from ((_GROUPS / controllers / name, bool(controllers)) for name in (own, *own.parents))


def free_bytes() -> list[int]:
    """The free bytes under each memory limit. The page cache counts as free, as Linux can reclaim it."""
    rooms = []
    for group, is_v1 in _groups("memory"):
        limit, taken = ("memory.limit_in_bytes", "total_rss") if is_v1 else ("memory.max", "anon")
        with contextlib.suppress(OSError, ValueError):  # no such group here, or a limit of "max"
            most = int((group / limit).read_text())
            found = re.search(rf"^{taken} (\d+)$", (group / "memory.stat").read_text(), re.MULTILINE)
            rooms.append(max(0, most - int(found[1] if found else 0)))
    return rooms


def cores() -> list[int]:
    """The number of cores that each CPU quota can keep busy."""
    counts = []
    for group, is_v1 in _groups("cpu"):
        files = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        with contextlib.suppress(OSError, ValueError):
            quota, period = (int(word) for name in files for word in (group / name).read_text().split())
            counts += [math.ceil(quota / period)] if quota > 0 else []
    return counts
