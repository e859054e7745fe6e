"""Running the head: its inputs, its programs, and each sampling row's output."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from nxgraph.backends.protocol import Backend, Buffer
from nxgraph.checkpoint.shards import assemble
from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Spec
from nxgraph.nn.sampler import logprobs_with_top
from nxgraph.programs.batch import RowOutput, SamplingRow, TokenScores
from nxgraph.programs.buckets import HeadBucket
from nxgraph.programs.edits import UNEDITED, Edited, Span, picked
from nxgraph.programs.programs import Programs
from nxgraph.runner.compiled import Compiled, Key


class Heads:
    def __init__(self, programs: Programs, backend: Backend, compiled: Compiled) -> None:
        self._programs, self._backend, self._compiled = programs, backend, compiled
        self._layout = functools.cache(programs.head_layout)
        self._edit_layout = functools.cache(programs.edit_layout)
        self._empty_masks: dict[Spec, Buffer] = {}
        self._greedy_params: dict[HeadBucket, Buffer] = {}

    def close(self) -> None:
        self._empty_masks, self._greedy_params = {}, {}

    def project(self, x: Array, adapter: int, *, norm: bool) -> list[Array | None]:
        """The logits of each hidden state. With `norm`, `x` holds values of the model's `last_tap`."""
        size, count = self._programs.buckets.head(len(x)).batch_size, len(x)
        if norm:
            program = self._compiled.program(Key(("norm", size)), lambda: self._programs.last_norm(size))
            padded = np.pad(x, [(0, size - count), (0, 0)], "edge")
            x = self._backend.get(program(padded, np.full(size, adapter, np.int32))[0])
        run = self.prepare(
            [SamplingRow(n, return_logits=True, adapter=adapter) for n in range(count)], (), ()
        )
        return [row.logits for row in run(x.astype(self._programs.model.hidden_dtype))]

    def prepare(
        self, rows: Sequence[SamplingRow], taps: tuple[str, ...], spans: Sequence[Span]
    ) -> Callable[[Array], list[RowOutput]]:
        """A function that runs the head on a step's hidden states, a few rows at a time to save memory."""
        size = self._programs.buckets.head_sizes[-1]
        parts = [self._prepare_part(rows[at : at + size], taps, spans) for at in range(0, len(rows), size)]
        return lambda hidden: [output for part in parts for output in part(hidden)]

    def _prepare_part(
        self, rows: Sequence[SamplingRow], taps: tuple[str, ...], spans: Sequence[Span]
    ) -> Callable[[Array], list[RowOutput]]:
        """The host picks the rows' hidden states, which spares a head program for each size of step."""
        bucket = self._programs.buckets.head(len(rows), samples=any(row.sampling for row in rows))
        indices = [row.token_index for row in rows]
        rows = [row._replace(token_index=n) for n, row in enumerate(rows)]
        edited = Edited.by(spans).within(self._programs.model.taps, in_head=True) if spans else UNEDITED
        head = self._compiled.program(
            Key(bucket, taps, edited), lambda: self._programs.head(bucket, taps, edited)
        )
        edits = [self._edit_layout(bucket, edited).pack(picked(spans, indices))] if edited else []

        def run(hidden: Array) -> list[RowOutput]:
            hidden = hidden[indices + indices[-1:] * (bucket.batch_size - len(rows))]
            tokens, logits, *tapped = head(hidden, self.params(bucket, rows), self.mask(bucket, rows), *edits)
            return self.outputs(rows, taps, tokens, logits, tapped)

        return run

    def outputs(
        self,
        rows: Sequence[SamplingRow],
        taps: Sequence[str],
        tokens: Buffer,
        logits: Buffer,
        tapped: list[Buffer],
    ) -> list[RowOutput]:
        chosen = self._backend.get(tokens).tolist()
        if not (taps or any(row.return_logits or row.scored for row in rows)):
            return [RowOutput(chosen[row.token_index]) for row in rows]
        table, arrays = self._assemble(logits), dict(zip(taps, map(self._backend.get, tapped), strict=True))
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
            {name: self._programs.model.taps[name].part(x, own, 0) for name, x in taps.items()},
        )

    def params(self, bucket: HeadBucket, rows: Sequence[SamplingRow]) -> Buffer | Array:
        """Pack the sampling parameters. Plain greedy ones never change, so their buffer is reused."""
        layout = self._layout(bucket)
        is_adapted = self._programs.model.head_has_adapters and any(row.adapter for row in rows)
        if is_adapted or any(row.sampling or row.repetition_penalty != 1 for row in rows):
            return layout.pack_params(rows)
        if bucket not in self._greedy_params:
            self._greedy_params[bucket] = self.replicate(layout.pack_params([]))
        return self._greedy_params[bucket]

    def mask(self, bucket: HeadBucket, rows: Sequence[SamplingRow]) -> Buffer | Array:
        layout = self._layout(bucket)
        if (mask := layout.pack_mask(rows)) is not None:
            return mask
        if layout.mask_spec not in self._empty_masks:
            self._empty_masks[layout.mask_spec] = self.replicate(np.zeros(*layout.mask_spec))
        return self._empty_masks[layout.mask_spec]

    def replicate(self, array: Array) -> Buffer:
        return self._backend.put([array] * self._programs.model.tp)

    def _assemble(self, logits: Buffer) -> Array:
        model = self._programs.model
        if not model.logits_sharding:
            return self._backend.get(logits)
        return assemble([self._backend.get(logits, rank) for rank in range(model.tp)], model.logits_sharding)
