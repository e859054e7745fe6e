"""A model on its devices: the weights, the pages' contents, and the compiled programs."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import numpy as np

from nxgraph.backends.protocol import Backend, Buffer, CopiesRows, Executable
from nxgraph.checkpoint.shards import Reader, assemble, shards
from nxgraph.engine import controls
from nxgraph.engine.cache.manager import Copy, Row
from nxgraph.engine.controls import Choice
from nxgraph.graph.dtypes import Array
from nxgraph.graph.recipes import Source
from nxgraph.hlo import Module
from nxgraph.programs.buckets import Bucket
from nxgraph.programs.programs import Head, PoolSizes, Programs


class Piece(NamedTuple):
    """The next tokens of a row. `horizon` is the least length that its sequence counts as having."""

    row: Row
    ids: list[int]
    horizon: int


class Hidden(NamedTuple):
    """A step's hidden states, still on the devices."""

    buffer: Buffer
    rows: int
    taps: dict[str, Array]


class _Program(NamedTuple):
    executable: Executable
    weights: list[Buffer]

    def __call__(self, *inputs: Buffer | Array) -> list[Buffer]:
        return self.executable([*inputs, *self.weights])


def _padded(integers: array[int], size: int) -> array[int]:
    return integers + array("i", [0]) * (size - len(integers))


class Runner:
    def __init__(self, programs: Programs, backend: Backend, read: Reader) -> None:
        self.programs, self.backend, self.read = programs, backend, read
        self.weights: dict[Source, Buffer] = {}
        self.pools: list[Buffer] = []
        self._sizes: PoolSizes = {}
        self._compiled: dict[Hashable, _Program] = {}
        self._no_marks: dict[int, Buffer] = {}
        self._greedy_controls: tuple[Hashable, Buffer] = (None, None)
        if programs.platform.ahead_of_time:
            modules = programs.for_generation()
            self._compiled.update(zip(modules, self._build(list(modules.values())), strict=True))
        else:
            self._place(programs.step(programs.buckets.step(1, 1), programs.pool_sizes))
            self._place(programs.head(Head(1, 1, samples=False)))

    def _place(self, module: Module) -> list[Buffer]:
        # Largest first: its temporary copies then come while the devices are still empty.
        for source, spec in sorted(module.weights.items(), key=lambda item: -np.prod(item[1].shape)):
            if source not in self.weights:
                arrays = shards(source, self.read, module.tp)
                assert (arrays[0].shape, arrays[0].dtype) == spec, f"{source} is not {spec}"
                self.weights[source] = self.backend.put(arrays)
        return [self.weights[source] for source in module.weights]

    def _build(self, modules: Sequence[Module], *, keep: bool = True) -> list[_Program]:
        executables = self.backend.compile(modules, keep=keep)
        return [_Program(run, self._place(module)) for run, module in zip(executables, modules, strict=True)]

    def _program(self, key: Hashable, write: Callable[[], Module]) -> _Program:
        if key not in self._compiled:
            (self._compiled[key],) = self._build([write()])
        return self._compiled[key]

    def resize(self, sizes: PoolSizes) -> None:
        """Make the pools, or grow them where memory is not taken lazily."""
        programs = self.programs
        sizes = programs.pool_sizes if programs.platform.lazy_memory else sizes
        if self.pools and sizes == self._sizes:
            return
        if self._sizes and sizes != self._sizes:
            self._compiled = {
                key: program for key, program in self._compiled.items() if isinstance(key, Head)
            }
        if not self.pools:
            self.pools = [self.backend.allocate(spec) for spec in programs.pools(sizes)]
        else:
            changes = list(zip(programs.pools(self._sizes), programs.pools(sizes), strict=True))
            growers = {
                change: self._build([programs.grow(*change)], keep=False)[0] for change in set(changes)
            }
            for layer, change in enumerate(changes):
                (self.pools[layer],) = growers[change](self.pools[layer])
        self._sizes = sizes

    def copy_page(self, copy: Copy) -> None:
        layers = [n for n, layer in enumerate(self.programs.layers) if layer.window == copy.window]
        if isinstance(self.backend, CopiesRows):
            return self.backend.copy_row([self.pools[n] for n in layers], copy.source, copy.destination)
        program = self._program(
            ("copy", copy.window), lambda: self.programs.copy_page(copy.window, self._sizes)
        )
        pair = np.array([copy.source, copy.destination], np.int32)
        _, *copied = program(pair, *(self.pools[layer] for layer in layers))
        for layer, pool in zip(layers, copied, strict=True):
            self.pools[layer] = pool

    def step(self, bucket: Bucket, pieces: Sequence[Piece], taps: tuple[str, ...] = ()) -> Hidden:
        """Write the pieces' keys and values. Their hidden states come in the same order."""
        program = self._program(
            (bucket, taps) if taps else bucket, lambda: self.programs.step(bucket, self._sizes, taps)
        )
        hidden, *outputs = program(self._integers(bucket, pieces), *self.pools)
        self.pools, tapped = outputs[: len(self.pools)], outputs[len(self.pools) :]
        return Hidden(
            hidden, max(bucket.tokens, self.programs.buckets.hidden_rows), self._named(taps, tapped)
        )

    def _named(self, names: Sequence[str], buffers: Sequence[Buffer]) -> dict[str, Array]:
        return {name: self.backend.get(buffer) for name, buffer in zip(names, buffers, strict=True)}

    def _integers(self, bucket: Bucket, pieces: Sequence[Piece]) -> Array:
        """The input that `Programs.step` describes. Padding writes to the scratch page."""
        size, page, width = bucket.tokens, self.programs.page_size, self.programs.pages(bucket.length)
        ids: list[int] = []
        positions: list[int] = []
        lengths: list[int] = []
        for row, new, horizon in pieces:
            span = range(row.computed, row.computed + len(new))
            ids += new
            positions += span
            lengths += [max(horizon, position + 1) for position in span]
        padding = [0] * (size - len(ids))
        # With one table for all, padding repeats the last position, so it sees only what is written.
        positions += padding if bucket.rows == size else [positions[-1]] * len(padding)
        # Not numpy: the weights have just swept the CPU's caches, and then each of its calls is slow.
        integers = array("i", ids + padding + positions + lengths + padding)
        for window in self.programs.windows:
            tables, slots = array("i"), list[int]()
            for row, new, _ in pieces:
                table, at = row.tables[window][:width], len(slots)
                tables += _padded(array("i", table), width) * min(len(new), bucket.rows)
                slots += [table[n // page] * page + n % page for n in positions[at : at + len(new)]]
            integers += array("i", slots + padding) + _padded(tables, bucket.rows * width)
        return np.frombuffer(integers, np.int32)

    def choose(
        self, hidden: Hidden, choices: Sequence[Choice], *, logits: bool, taps: tuple[str, ...] = ()
    ) -> tuple[list[int], Array | None, dict[str, Array]]:
        """A token for each choice, the raw logits if they are asked for, and the head's taps."""
        definition, rows = self.programs.definition, self.programs.buckets.head(len(choices))
        picks: Sequence[int] = [choice.pick for choice in choices]
        if self.programs.platform.host_memory and hidden.rows != rows:
            # Picking rows here is free, and spares a head program for each size of step.
            picked = self.backend.get(hidden.buffer)[[*picks, *[0] * (rows - len(picks))]]
            hidden, picks = Hidden(picked, rows, {}), range(len(picks))
        head = Head(hidden.rows, rows, any(choice.request.settings.temperature for choice in choices), taps)
        marks = controls.marks(choices, head, definition.vocabulary)
        tokens, raw, *tapped = self._program(head, lambda: self.programs.head(head))(
            hidden.buffer,
            self._controls(choices, picks, head),
            self._blank_marks(rows) if marks is None else marks,
        )
        chosen = self.backend.get(tokens)[: len(choices)].tolist()
        return chosen, self._logits(raw) if logits else None, self._named(taps, tapped)

    def _controls(self, choices: Sequence[Choice], picks: Sequence[int], head: Head) -> Buffer | Array:
        """Greedy ones rarely change from step to step, so on the CPU the last buffer is kept."""
        definition = self.programs.definition
        if head.samples or not self.programs.platform.host_memory:
            return controls.controls(choices, picks, head, definition.vocabulary)
        key = (head, *picks, *(choice.request.settings.repetition_penalty for choice in choices))
        if key != self._greedy_controls[0]:
            table = controls.controls(choices, picks, head, definition.vocabulary)
            self._greedy_controls = (key, self.backend.put([table] * definition.tp))
        return self._greedy_controls[1]

    def _blank_marks(self, rows: int) -> Buffer:
        if rows not in self._no_marks:
            definition = self.programs.definition
            self._no_marks[rows] = self.backend.put(
                [np.zeros((rows, definition.vocabulary), np.uint8)] * definition.tp
            )
        return self._no_marks[rows]

    def _logits(self, buffer: Buffer) -> Array:
        definition = self.programs.definition
        if not definition.logits_sharding:
            return self.backend.get(buffer)
        return assemble(
            [self.backend.get(buffer, rank) for rank in range(definition.tp)], definition.logits_sharding
        )

    def close(self) -> None:
        self.pools, self.weights, self._compiled, self._no_marks = [], {}, {}, {}
        self._greedy_controls = (None, None)
        self.backend.close()
