"""Backends compile modules, hold buffers on devices, and run programs."""

from pathlib import Path

from nxgraph.backends.neuron import hardware
from nxgraph.backends.protocol import Backend
from nxgraph.errors import Error
from nxgraph.util.validation import whole_number

MAX_TP = 64
NAMES = ("auto", "cpu", "gpu", "neuron", "torch-xla")


def create(name: str = "auto", tp: int = 1, *, kernels: bool = True, compiled: Path | None = None) -> Backend:
    tp = whole_number("tp", tp, 1, MAX_TP)
    if name not in NAMES:
        raise Error(f"unknown backend {name!r}: choose from {', '.join(NAMES)}")
    if name == "auto":
        name = "neuron" if compiled is not None or hardware.present() else "cpu"
    if name == "neuron":
        from nxgraph.backends.neuron.backend import NeuronBackend

        return NeuronBackend(tp, compiled)
    if compiled is not None:
        raise Error(f"compiled= holds programs for backend 'neuron', which backend {name!r} cannot run")
    if name == "torch-xla":
        from nxgraph.backends.torch_xla import TorchXlaBackend

        return TorchXlaBackend(tp)
    from nxgraph.backends.xla import XlaBackend

    return XlaBackend(name, tp, kernels=kernels)
