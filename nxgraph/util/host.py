"""The cores and the memory that this process may use. A container's limits count."""

import os

from nxgraph.util import control_groups


def core_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min([cores, *control_groups.cores()])


def available_memory() -> int:
    """The bytes that this process can still allocate."""
    import psutil

    return min([int(psutil.virtual_memory().available), *control_groups.free_bytes()])
