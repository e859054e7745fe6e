"""Running a `Batch` on the devices."""

from __future__ import annotations

import functools
import math
import time
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from nxgraph.backends.protocol import Backend, Bucketing, Buffer, CopiesRows, Executable, PoolMemory
from nxgraph.checkpoint.shards import Reader, assemble
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Spec
from nxgraph.graph.recipes import Source
from nxgraph.graph.weights import is_vector
from nxgraph.hlo import Module
from nxgraph.nn.candidates import UNDECIDED
from nxgraph.nn.sampler import logprobs_with_top
from nxgraph.programs.batch import (
    Batch,
    PageCopy,
    PoolSizes,
    RowOutput,
    SamplingRow,
    StepOutput,
    TokenScores,
)
from nxgraph.programs.buckets import Bucket, HeadBucket
from nxgraph.programs.edits import UNEDITED, Edited, Span, picked
from nxgraph.programs.programs import Programs
from nxgraph.runner.draft_weights import Activity, DraftWeights
from nxgraph.runner.weights import WeightStore


class MissingProgram(Exception):
    """A program for taps or edits could not be built, and the step has not run. Its cause says why."""


class _Program(NamedTuple):
    executable: Executable
    weights: list[Buffer]
    recipes: Mapping[Source, Spec]
    activity: Activity

    def __call__(self, *inputs: Buffer | Array) -> list[Buffer]:
        self.activity.last_run = math.inf
        try:
            return self.executable([*inputs, *self.weights])
        finally:
            self.activity.last_run = time.perf_counter()


class Runner:
    """Runs each batch as a step and then a head, or as both in one. Programs compile when first needed."""

    def __init__(self, programs: Programs, backend: Backend, read: Reader) -> None:
        self.programs, self.backend, self.read = programs, backend, read
        self.weights = WeightStore(backend, read)
        self.draft_weights: DraftWeights | None = None
        self.activity = Activity()
        self.pools: list[Buffer] = []
        self._sizes: PoolSizes = {}
        self._lazy = programs.platform.pool_memory is PoolMemory.LAZY
        self._compiled: dict[tuple[Hashable, tuple[str, ...], Edited], _Program] = {}  # by bucket and taps
        self._step_layout = functools.cache(programs.step_layout)
        self._head_layout = functools.cache(programs.head_layout)
        self._edit_layout = functools.cache(programs.edit_layout)
        self._written: dict[str, Module] = {}  # by name: the modules that loading wrote, until they compile
        self._empty_masks: dict[Spec, Buffer] = {}
        self._greedy_params: dict[HeadBucket, Buffer] = {}
        self._previous: list[Buffer] = []  # off the CPU kernels, the tokens of the last decode step
        # Whether a token's result is the same in every bucket, bit for bit. XLA's own sums are not.
        self.is_batch_invariant = programs.is_ragged
        if programs.platform.bucketing is Bucketing.AHEAD_OF_TIME:
            modules = programs.for_generation()
            for bucket, program in zip(modules, self._build(list(modules.values())), strict=True):
                is_decode = isinstance(bucket, Bucket) and not bucket.is_prefill
                self._compiled[("decode", bucket, True) if is_decode else bucket, (), UNEDITED] = program
        else:
            # A norm that is fused away here may be on its own in another program, which must not need the
            # checkpoint again.
            vectors = {
                source: spec for source, spec in programs.model.weights.items() if is_vector(source, spec)
            }
            for module in programs.for_decoding():
                self.weights.place(module.weights | vectors)
                # Growing pools start at another size than this module's.
                self._written = {module.name: module} if self._lazy else {}
                self.is_batch_invariant = self.is_batch_invariant and not module.sums_floats()

    def run(self, batch: Batch) -> StepOutput:
        return self.launch(batch)()

    def launch(self, batch: Batch) -> Callable[[], StepOutput]:
        """Start a step, and return a function that waits for its output.

        Where the backend runs programs in the background, this returns before the devices have finished.
        """
        self.resize(batch.pool_sizes)
        for copy in batch.page_copies:
            self._copy_page(copy)
        bucket, programs, spans = batch.bucket, self.programs, batch.edited_spans()
        edited = Edited.by(spans) if spans else UNEDITED
        if self._is_decode(batch):
            return self._launch_decode(batch, spans, edited)
        body_taps, head_taps = programs.model.split_taps(batch.taps) if batch.taps else ((), ())
        edited = edited and edited.within(programs.model.taps, in_head=False)
        step = self._program(
            bucket, body_taps, edited, lambda: programs.step(bucket, self._sizes, body_taps, edited)
        )
        heads = self._heads(batch.rows, head_taps, spans)
        integers = self._step_layout(bucket).pack(batch.chunks)
        hidden, *outputs = step(integers, *self.pools, *self._edits(batch, spans, edited))
        self.pools, tapped = outputs[: len(self.pools)], outputs[len(self.pools) :]

        # Buffers are arguments, not closure variables, which the traceback of a failure would keep alive.
        def wait(hidden: Buffer, tapped: list[Buffer]) -> StepOutput:
            states = self.backend.get(hidden) if batch.rows or batch.return_hidden else None
            rows = [] if states is None else heads(states)
            taps = dict(zip(body_taps, map(self.backend.get, tapped), strict=True))
            return StepOutput(rows, states if batch.return_hidden else None, taps)

        return functools.partial(wait, hidden, tapped)

    def _edits(self, batch: Batch, spans: Sequence[Span], edited: Edited) -> list[Array]:
        """The last input of a step that edits taps."""
        if not edited:
            return []
        real = batch.num_tokens if self.programs.is_ragged else None
        return [self._edit_layout(batch.bucket, edited).pack(spans, real)]

    def project(self, x: Array, adapter: int, *, norm: bool) -> list[Array | None]:
        """The logits of each hidden state. With `norm`, `x` holds values of the model's `last_tap`."""
        size, count = self.programs.buckets.head(len(x)).batch_size, len(x)
        if norm:
            program = self._program(("norm", size), (), UNEDITED, lambda: self.programs.last_norm(size))
            (hidden,) = program(
                np.pad(x, [(0, size - count), (0, 0)], "edge"), np.full(size, adapter, np.int32)
            )
            x = self.backend.get(hidden)
        rows = [SamplingRow(n, return_logits=True, adapter=adapter) for n in range(count)]
        return [row.logits for row in self._heads(rows, (), ())(x.astype(self.programs.model.hidden_dtype))]

    def _is_decode(self, batch: Batch) -> bool:
        """Whether one program runs the batch's step and its head."""
        if not self.programs.is_ragged:
            return not (batch.bucket.is_prefill or batch.taps)
        fits = batch.bucket.num_tokens <= self.programs.buckets.head_sizes[-1]
        all_rows = len(batch.rows) == batch.num_tokens
        return fits and all_rows and not (batch.taps or batch.return_hidden)

    def _decode_program(self, bucket: Bucket, edited: Edited, *, samples: bool, draft: bool) -> _Program:
        def write() -> Module:
            written = self._written.pop(f"decode_{bucket.name}", None) if samples and not edited else None
            return written or self.programs.decode(bucket, self._sizes, samples=samples, edited=edited)

        program = self._program(("decode", bucket, samples), (), edited, write)
        if draft and (key := (("draft", bucket), (), edited)) not in self._compiled:
            assert self.draft_weights
            weights = self.weights.place(program.recipes, self.draft_weights.copies)
            self._compiled[key] = program._replace(weights=weights)
        return self._compiled[key] if draft else program

    def _launch_decode(self, batch: Batch, spans: Sequence[Span], edited: Edited) -> Callable[[], StepOutput]:
        bucket, rows, programs = batch.bucket, batch.rows, self.programs
        # A platform that compiles on use has a quicker program for greedy steps.
        samples = programs.platform.bucketing is not Bucketing.PADDED or any(row.sampling for row in rows)
        head = HeadBucket(bucket.num_tokens, samples)
        if not (programs.is_ragged or self._previous):
            self._previous = [self._replicate(np.zeros(*programs.tokens_spec))]
        program = self._decode_program(bucket, edited, samples=samples, draft=batch.draft)
        tokens, *self.pools, logits, last = program(
            self._step_layout(bucket).pack(batch.chunks),
            *self.pools,
            self._params(head, rows),
            self._mask(head, rows),
            *self._previous,
            *self._edits(batch, spans, edited),
        )
        self._previous = [] if programs.is_ragged else [tokens]

        def wait(tokens: Buffer, logits: Buffer, last: Buffer) -> StepOutput:
            outputs = self._row_outputs(rows, (), tokens, logits, [])
            if programs.is_ragged:
                return StepOutput(outputs, margins=self.backend.get(last).tolist() if batch.draft else ())
            late = [n for n, output in enumerate(outputs) if output.token == UNDECIDED]
            if not (late or batch.return_hidden):
                return StepOutput(outputs)
            hidden = self.backend.get(last)
            for n, output in zip(late, self._heads([rows[n] for n in late], (), spans)(hidden), strict=True):
                outputs[n] = output
            return StepOutput(outputs, hidden, late_rows=late)

        return functools.partial(wait, tokens, logits, last)

    def resize(self, sizes: PoolSizes) -> None:
        """Make the pools, or grow them. Pools that take memory lazily always have their full size."""
        if self.pools and (self._lazy or sizes == self._sizes):
            return
        programs = self.programs
        sizes = programs.pool_sizes if self._lazy else sizes
        if self._sizes and sizes != self._sizes:  # Every program but the heads has the pools in its shape.
            self._compiled = {key: p for key, p in self._compiled.items() if isinstance(key[0], HeadBucket)}
        if not self.pools:
            self.pools = [self.backend.allocate(spec) for spec in programs.pools.specs(sizes)]
        else:
            changes = list(zip(programs.pools.specs(self._sizes), programs.pools.specs(sizes), strict=True))
            growers = {
                change: self._build([programs.grow(*change)], keep=False)[0] for change in set(changes)
            }
            for index, change in enumerate(changes):
                (self.pools[index],) = growers[change](self.pools[index])
        self._sizes = sizes

    def discard_pools(self) -> None:
        """Forget the pools after a step has failed. The next step makes new ones."""
        self.pools, self._previous = [], []

    def close(self) -> None:
        if self.draft_weights:
            self.draft_weights.close()
        self.weights.close()
        self.pools, self._compiled, self._empty_masks = [], {}, {}
        self._greedy_params, self._previous = {}, []
        self.backend.close()

    def _build(self, modules: Sequence[Module], *, keep: bool = True) -> list[_Program]:
        return [
            _Program(run, self.weights.place(module.weights), module.weights, self.activity)
            for run, module in zip(self.backend.compile(modules, keep=keep), modules, strict=True)
        ]

    def _program(
        self, bucket: Hashable, taps: tuple[str, ...], edited: Edited, write: Callable[[], Module]
    ) -> _Program:
        if not (program := self._compiled.get((bucket, taps, edited))):
            try:
                program = self._compiled[bucket, taps, edited] = self._build([write()])[0]
            except Error as error:
                if taps or edited:
                    raise MissingProgram from error
                raise
        return program

    def _copy_page(self, copy: PageCopy) -> None:
        indices = self.programs.pools.arrange(self._sizes).buffers_of(copy.policy)
        pools = [self.pools[index] for index in indices]
        if isinstance(self.backend, CopiesRows):
            return self.backend.copy_row(pools, copy.source, copy.destination)
        program = self._program(
            ("copy", copy.policy), (), UNEDITED, lambda: self.programs.copy_page(copy.policy, self._sizes)
        )
        _, *copied = program(np.array([copy.source, copy.destination], np.int32), *pools)
        for index, pool in zip(indices, copied, strict=True):
            self.pools[index] = pool

    def _heads(
        self, rows: Sequence[SamplingRow], taps: tuple[str, ...], spans: Sequence[Span]
    ) -> Callable[[Array], list[RowOutput]]:
        """A function that runs the head on a step's hidden states, a few rows at a time to save memory."""
        size = self.programs.buckets.head_sizes[-1]
        parts = [self._head(rows[at : at + size], taps, spans) for at in range(0, len(rows), size)]
        return lambda hidden: [output for part in parts for output in part(hidden)]

    def _head(
        self, rows: Sequence[SamplingRow], taps: tuple[str, ...], spans: Sequence[Span]
    ) -> Callable[[Array], list[RowOutput]]:
        """The host picks the rows' hidden states, which spares a head program for each size of step."""
        bucket = self.programs.buckets.head(len(rows), samples=any(row.sampling for row in rows))
        indices = [row.token_index for row in rows]
        rows = [row._replace(token_index=n) for n, row in enumerate(rows)]
        edited = Edited.by(spans).within(self.programs.model.taps, in_head=True) if spans else UNEDITED
        head = self._program(bucket, taps, edited, lambda: self.programs.head(bucket, taps, edited))
        edits = [self._edit_layout(bucket, edited).pack(picked(spans, indices))] if edited else []

        def run(hidden: Array) -> list[RowOutput]:
            hidden = hidden[indices + indices[-1:] * (bucket.batch_size - len(rows))]
            tokens, logits, *tapped = head(
                hidden, self._params(bucket, rows), self._mask(bucket, rows), *edits
            )
            return self._row_outputs(rows, taps, tokens, logits, tapped)

        return run

    def _row_outputs(
        self,
        rows: Sequence[SamplingRow],
        taps: Sequence[str],
        tokens: Buffer,
        logits: Buffer,
        tapped: list[Buffer],
    ) -> list[RowOutput]:
        chosen = self.backend.get(tokens).tolist()
        if not (taps or any(row.return_logits or row.scored for row in rows)):
            return [RowOutput(chosen[row.token_index]) for row in rows]
        table, arrays = self._assemble(logits), dict(zip(taps, map(self.backend.get, tapped), strict=True))
        return [
            self._row_output(row, chosen[row.token_index], table[row.token_index], arrays) for row in rows
        ]

    def _row_output(self, row: SamplingRow, token: int, logits: Array, taps: dict[str, Array]) -> RowOutput:
        own = range(row.token_index, row.token_index + 1)
        return RowOutput(
            token,
            logits if row.return_logits else None,
            TokenScores(*logprobs_with_top(logits, *row.scored), token == row.scored.token)
            if row.scored and token >= 0
            else None,
            {name: self.programs.model.taps[name].part(x, own, 0) for name, x in taps.items()},
        )

    def _params(self, bucket: HeadBucket, rows: Sequence[SamplingRow]) -> Buffer | Array:
        """Pack the sampling parameters. Plain greedy ones never change, so their buffer is reused."""
        layout = self._head_layout(bucket)
        is_adapted = self.programs.model.head_has_adapters and any(row.adapter for row in rows)
        if is_adapted or any(row.sampling or row.repetition_penalty != 1 for row in rows):
            return layout.pack_params(rows)
        if bucket not in self._greedy_params:
            self._greedy_params[bucket] = self._replicate(layout.pack_params([]))
        return self._greedy_params[bucket]

    def _mask(self, bucket: HeadBucket, rows: Sequence[SamplingRow]) -> Buffer | Array:
        layout = self._head_layout(bucket)
        if (mask := layout.pack_mask(rows)) is not None:
            return mask
        if layout.mask_spec not in self._empty_masks:
            self._empty_masks[layout.mask_spec] = self._replicate(np.zeros(*layout.mask_spec))
        return self._empty_masks[layout.mask_spec]

    def _replicate(self, array: Array) -> Buffer:
        return self.backend.put([array] * self.programs.model.tp)

    def _assemble(self, logits: Buffer) -> Array:
        model = self.programs.model
        if not model.logits_sharding:
            return self.backend.get(logits)
        return assemble([self.backend.get(logits, rank) for rank in range(model.tp)], model.logits_sharding)
