"""Calling a compiled program on numpy arrays, for numpy results."""

from collections.abc import Sequence

import numpy as np

from nxgraph.backends.protocol import Backend, Buffer, Executable, SharesMemory
from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Spec, total_bytes

_SMALL_BYTES = 2**16


class HostCall:
    """Making a buffer takes longer than a small program runs, so small inputs are copied into kept ones."""

    def __init__(
        self, backend: Backend, executable: Executable, inputs: Sequence[Spec], weights: list[Buffer]
    ) -> None:
        self._backend, self._executable, self._weights = backend, executable, weights
        self._idle: list[list[tuple[Array, Buffer]]] = []  # empty while a thread is using the kept buffers
        if isinstance(backend, SharesMemory) and total_bytes(inputs) <= _SMALL_BYTES:
            kept = [pair for spec in inputs if (pair := backend.shared(spec))]
            self._idle = [kept] if len(kept) == len(inputs) else []

    def __call__(self, inputs: Sequence[Array]) -> list[Array]:
        try:
            kept = self._idle.pop()
        except IndexError:
            return self._run([np.array(x, order="C", copy=None) for x in inputs])
        buffers = []
        for x, (array, buffer) in zip(inputs, kept, strict=True):
            array[...] = x
            buffers.append(buffer)
        results = self._run(buffers)
        self._idle.append(kept)  # After an error they are dropped, as the program may still be reading them.
        return results

    def _run(self, inputs: list[Buffer]) -> list[Array]:
        return [np.array(self._backend.get(y)) for y in self._executable(inputs + self._weights)]
