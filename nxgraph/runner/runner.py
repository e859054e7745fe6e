"""Running a `Batch` on the devices."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from nxgraph.backends.protocol import Backend, Bucketing, Buffer, CopiesRows, PoolMemory
from nxgraph.checkpoint.shards import Reader
from nxgraph.graph.dtypes import Array
from nxgraph.graph.weights import is_vector
from nxgraph.hlo import Module
from nxgraph.nn.candidates import UNDECIDED
from nxgraph.nn.state import Policy
from nxgraph.programs.batch import (
    Batch,
    PageCopy,
    PoolSizes,
    StepOutput,
)
from nxgraph.programs.buckets import Bucket, HeadBucket
from nxgraph.programs.edits import UNEDITED, Edited, Span
from nxgraph.programs.programs import Programs
from nxgraph.runner.compiled import Compiled, Key, Program
from nxgraph.runner.draft_weights import Activity, DraftWeights
from nxgraph.runner.heads import Heads
from nxgraph.runner.weights import WeightStore


class Runner:
    """Runs each batch as a step and then a head, or as both in one. Programs compile when first needed."""

    def __init__(self, programs: Programs, backend: Backend, read: Reader) -> None:
        self.programs, self.backend, self.read = programs, backend, read
        self.weights = WeightStore(backend, read)
        self.draft_weights: DraftWeights | None = None
        self.activity = Activity()
        self.pools: list[Buffer] = []
        self._sizes: PoolSizes = {}
        self._buffers_of: dict[Policy, list[int]] = {}  # the places in `pools`
        self._lazy = programs.platform.pool_memory is PoolMemory.LAZY
        self.compiled = Compiled(backend, self.weights, self.activity)
        self.heads = Heads(programs, backend, self.compiled)
        self._step_layout = functools.cache(programs.step_layout)
        self._edit_layout = functools.cache(programs.edit_layout)
        self._written: dict[str, Module] = {}  # by name: the modules that loading wrote, until they compile
        self._previous: list[Buffer] = []  # off the CPU kernels, the tokens of the last decode step
        # Whether a token's result is the same in every bucket, bit for bit. XLA's own sums are not.
        self.is_batch_invariant = programs.is_ragged
        if programs.platform.bucketing is Bucketing.AHEAD_OF_TIME:
            modules = programs.for_generation()
            for bucket, program in zip(modules, self.compiled.build(list(modules.values())), strict=True):
                is_decode = isinstance(bucket, Bucket) and not bucket.is_prefill
                self.compiled[Key(("decode", bucket, True) if is_decode else bucket)] = program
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
        key = self.compiled.covering(
            Key(bucket, body_taps, edited.within(programs.model.taps, in_head=False))
        )
        step = self.compiled.program(key, lambda: programs.step(bucket, self._sizes, key.taps, key.edited))
        heads = self.heads.prepare(batch.rows, head_taps, spans)
        integers = self._step_layout(bucket).pack(batch.chunks)
        hidden, *outputs = step(integers, *self.pools, *self._edits(batch, spans, key.edited))
        self.pools, tapped = outputs[: len(self.pools)], outputs[len(self.pools) :]

        # Buffers are arguments, not closure variables, which the traceback of a failure would keep alive.
        def wait(hidden: Buffer, tapped: list[Buffer]) -> StepOutput:
            states = self.backend.get(hidden) if batch.rows or batch.return_hidden else None
            rows = [] if states is None else heads(states)
            taps = {
                name: self.backend.get(x)
                for name, x in zip(key.taps, tapped, strict=True)
                if name in body_taps
            }
            return StepOutput(rows, states if batch.return_hidden else None, taps)

        return functools.partial(wait, hidden, tapped)

    def _edits(self, batch: Batch, spans: Sequence[Span], edited: Edited) -> list[Array]:
        """The last input of a step that edits taps."""
        if not edited:
            return []
        real = batch.num_tokens if self.programs.is_ragged else None
        return [self._edit_layout(batch.bucket, edited).pack(spans, real)]

    def _is_decode(self, batch: Batch) -> bool:
        """Whether one program runs the batch's step and its head."""
        if not self.programs.is_ragged:
            return not (batch.bucket.is_prefill or batch.taps)
        fits = batch.bucket.num_tokens <= self.programs.buckets.head_sizes[-1]
        all_rows = len(batch.rows) == batch.num_tokens
        return fits and all_rows and not (batch.taps or batch.return_hidden)

    def _decode_program(self, bucket: Bucket, edited: Edited, *, samples: bool, draft: bool) -> Program:
        def write() -> Module:
            written = self._written.pop(f"decode_{bucket.name}", None) if samples and not edited else None
            return written or self.programs.decode(bucket, self._sizes, samples=samples, edited=edited)

        program = self.compiled.program(Key(("decode", bucket, samples), (), edited), write)
        if draft and (key := Key(("draft", bucket), (), edited)) not in self.compiled:
            assert self.draft_weights
            weights = self.weights.place(program.recipes, self.draft_weights.copies)
            self.compiled[key] = program._replace(weights=weights)
        return self.compiled[key] if draft else program

    def _launch_decode(self, batch: Batch, spans: Sequence[Span], edited: Edited) -> Callable[[], StepOutput]:
        bucket, rows, programs = batch.bucket, batch.rows, self.programs
        # A platform that compiles on use has a quicker program for greedy steps.
        samples = programs.platform.bucketing is not Bucketing.PADDED or any(row.sampling for row in rows)
        head = HeadBucket(bucket.num_tokens, samples)
        if not (programs.is_ragged or self._previous):
            self._previous = [self.heads.replicate(np.zeros(*programs.tokens_spec))]
        if edited:
            edited = self.compiled.covering(Key(("decode", bucket, samples), (), edited)).edited
        program = self._decode_program(bucket, edited, samples=samples, draft=batch.draft)
        tokens, *self.pools, logits, last = program(
            self._step_layout(bucket).pack(batch.chunks),
            *self.pools,
            self.heads.params(head, rows),
            self.heads.mask(head, rows),
            *self._previous,
            *self._edits(batch, spans, edited),
        )
        self._previous = [] if programs.is_ragged else [tokens]

        def wait(tokens: Buffer, logits: Buffer, last: Buffer) -> StepOutput:
            outputs = self.heads.outputs(rows, (), tokens, logits, [])
            if programs.is_ragged:
                return StepOutput(outputs, margins=self.backend.get(last).tolist() if batch.draft else ())
            late = [n for n, output in enumerate(outputs) if output.token == UNDECIDED]
            if not (late or batch.return_hidden):
                return StepOutput(outputs)
            hidden = self.backend.get(last)
            for n, output in zip(
                late, self.heads.prepare([rows[n] for n in late], (), spans)(hidden), strict=True
            ):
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
            for key in [key for key in self.compiled if not isinstance(key.shape, HeadBucket)]:
                del self.compiled[key]
        if not self.pools:
            self.pools = [self.backend.allocate(spec) for spec in programs.pools.specs(sizes)]
        else:
            changes = list(zip(programs.pools.specs(self._sizes), programs.pools.specs(sizes), strict=True))
            growers = {
                change: self.compiled.build([programs.grow(*change)], keep=False)[0]
                for change in set(changes)
            }
            for index, change in enumerate(changes):
                (self.pools[index],) = growers[change](self.pools[index])
        self._sizes, arranged = sizes, programs.pools.arrange(sizes)
        self._buffers_of = {policy: arranged.buffers_of(policy) for policy in sizes}

    def discard_pools(self) -> None:
        """Forget the pools after a step has failed. The next step makes new ones."""
        self.pools, self._previous = [], []

    def close(self) -> None:
        if self.draft_weights:
            self.draft_weights.close()
        self.weights.close()
        self.compiled.clear()
        self.heads.close()
        self.discard_pools()
        self.backend.close()

    def _copy_page(self, copy: PageCopy) -> None:
        indices = self._buffers_of[copy.policy]
        pools = [self.pools[index] for index in indices]
        if isinstance(self.backend, CopiesRows):
            return self.backend.copy_row(pools, copy.source, copy.destination)
        program = self.compiled.program(
            Key(("copy", copy.policy)), lambda: self.programs.copy_page(copy.policy, self._sizes)
        )
        _, *copied = program(np.array([copy.source, copy.destination], np.int32), *pools)
        for index, pool in zip(indices, copied, strict=True):
            self.pools[index] = pool
