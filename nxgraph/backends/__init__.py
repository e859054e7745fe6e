"""Compiling, placing and running."""

from pathlib import Path

from nxgraph.backends.protocol import Backend
from nxgraph.errors import Error
from nxgraph.validation import whole_number

MAX_TP = 64


def create(name: str = "auto", tp: int = 1, *, kernels: bool = True, compiled: Path | None = None) -> Backend:
    tp = whole_number("tp", tp, 1, MAX_TP)
    if name in ("auto", "cpu", "gpu"):
        from nxgraph.backends.xla import XlaBackend

        return XlaBackend("gpu" if name == "gpu" else "cpu", tp, kernels=kernels)
    if name == "torch-xla":
        from nxgraph.backends.torch_xla import TorchXlaBackend

        return TorchXlaBackend(tp)
    raise Error(f"unknown backend {name!r}: choose from auto, cpu, gpu, torch-xla")
