"""The weights that a model's programs share."""

import weakref
from collections.abc import Mapping

import numpy as np

from nxgraph.backends.protocol import Backend, Buffer
from nxgraph.checkpoint.shards import Reader, load_shards
from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Spec
from nxgraph.graph.recipes import Addresses, Source
from nxgraph.native.slabs import Slabs


class WeightStore:
    """Loads each weight once. Those that the CPU kernels find by address stay numpy arrays."""

    def __init__(self, backend: Backend, read: Reader) -> None:
        self._backend, self._read, self._tp = backend, read, backend.platform.target.tp
        self.buffers: dict[Source, Buffer] = {}
        self.arrays: dict[Source, list[Array]] = {}
        self.matrices: dict[Source, list[Array]] = {}  # the arrays that linear layers multiply by

    def place(
        self, weights: Mapping[Source, Spec], replacements: Mapping[Source, list[Array]] | None = None
    ) -> list[Buffer]:
        """The buffers of a program's weights. `replacements` stand in for some of the matrices."""
        tables = [source for source in weights if isinstance(source, Addresses)]
        arrays = dict.fromkeys(x for table in tables for x in table.arrays if x and x not in self.arrays)
        buffers = {x: spec for x, spec in weights.items() if x not in tables and x not in self.buffers}
        for source, shards in load_shards(arrays | buffers, self._read, self._tp):
            if source in arrays:
                self.arrays[source] = shards
            if spec := buffers.get(source):
                assert (shards[0].shape, shards[0].dtype) == spec, f"{source} is not {spec}"
                self.buffers[source] = self._backend.put(shards)
        self.matrices |= {source: self.arrays[source] for table in tables for source in table.matrices}
        return [
            self._table(source, replacements or {}) if isinstance(source, Addresses) else self.buffers[source]
            for source in weights
        ]

    def _table(self, table: Addresses, replacements: Mapping[Source, list[Array]]) -> Buffer:
        entries = [source and (replacements.get(source) or self.arrays[source]) for source in table.arrays]
        shards = []
        for rank in range(self._tp):
            addresses = np.array([entry[rank].ctypes.data if entry else 0 for entry in entries], np.uint64)
            shard = Slabs(0).allocate(addresses.nbytes).view(np.uint32)
            shard[:], shard.flags.writeable = addresses.view(np.uint32), False
            # XLA uses an aligned, read-only array in place, and keeps it for as long as a run may read it.
            # The arrays that it points to live as long.
            weakref.finalize(shard, lambda *_: None, entries, list(self.matrices.values()))
            shards.append(shard)
        return self._backend.put(shards)

    def close(self) -> None:
        self.buffers, self.arrays, self.matrices = {}, {}, {}
