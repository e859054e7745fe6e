"""Turning the scheduled requests into a `Batch`, and giving each its part of the step's output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nxgraph.engine import host_sampling
from nxgraph.engine.cache.manager import CachedSequence
from nxgraph.engine.request import Request
from nxgraph.graph.dtypes import Array
from nxgraph.nn.sampler import NOT_FINITE
from nxgraph.programs.batch import Chunk, RowOutput, Sampling, SamplingRow, StepOutput


class NotFinite(Exception):
    """The model's output for a request holds NaN or an infinity."""


class ScheduledSequence(NamedTuple):
    """A request's part in a step: `num_tokens` of its own tokens, then draft tokens to verify."""

    request: Request
    sequence: CachedSequence
    num_tokens: int
    drafts: list[int]
    # In a step that is launched ahead, the id that stands for the token which the step before is choosing.
    pending: int | None = None

    def chunk(self) -> Chunk:
        request, start = self.request, self.sequence.num_computed
        token_ids = request.tokens[start : start + self.num_tokens] + self.drafts
        if self.pending is not None:
            token_ids, start = [self.pending], start + 1
        tables, states = self.sequence.block_tables, self.sequence.states.slots
        return Chunk(token_ids, start, request.rope_length, tables, states, request.adapter)

    def needed_tokens(self, offset: int) -> range:
        """The step's tokens whose results a request with `reads` still needs. Its chunk is at `offset`."""
        return range(
            offset + max(0, self.request.read_from - self.sequence.num_computed), offset + self.num_tokens
        )

    def sampling_rows(self, offset: int, vocab_size: int) -> list[SamplingRow]:
        """The rows that the head must compute for this request, whose chunk starts at `offset`."""
        request, start = self.request, self.sequence.num_computed
        if self.pending is not None:
            return [next_token_row(request, offset, [self.pending], vocab_size)]
        if not request.reads:
            if start + self.num_tokens < len(request.tokens):
                return []
            last = offset + self.num_tokens - 1
            return [
                next_token_row(request, last + n, self.drafts[:n], vocab_size)
                for n in range(len(self.drafts) + 1)
            ]
        if request.reads == "score":
            # The last token has no successor. Its row is still computed, to show whether it is finite.
            following = [*request.tokens[start + 1 : start + 1 + self.num_tokens], 0]
            return [
                SamplingRow(n, scored_token=following[n - offset], adapter=request.adapter)
                for n in self.needed_tokens(offset)
            ]
        return [
            SamplingRow(n, return_logits=True, adapter=request.adapter)
            for n in self.needed_tokens(offset)
            if request.reads == "logits"
        ]

    def deliver(self, output: StepOutput, offset: int, rows: Sequence[RowOutput]) -> None:
        """Give the request its results. Raises `NotFinite`, or whatever the request's callbacks raise."""
        if self.request.reads:
            return self._deliver_reads(output, self.needed_tokens(offset), rows)
        request = self.request
        for n, (token, logits, _, _) in enumerate(rows):
            if n and (request.finish_reason or request.tokens[-1] != self.drafts[n - 1]):
                break
            if token == NOT_FINITE:
                raise NotFinite
            if request.params.processors and logits is not None:
                token = host_sampling.choose(request, logits)
            request.accept(token, logits)

    def _deliver_reads(self, output: StepOutput, needed: range, rows: Sequence[RowOutput]) -> None:
        request = self.request
        if not needed:
            return
        results: Array | Sequence[object]
        if request.reads == "hidden":
            assert output.hidden is not None
            results = output.hidden[needed.start : needed.stop]
            is_finite = bool(np.isfinite(results).all())
        else:
            results = [row.logprob if request.reads == "score" else row.logits for row in rows]
            is_finite = all(row.token != NOT_FINITE for row in rows)
        if not is_finite and request.taps is None:  # Taps are how users find where a NaN comes from.
            raise NotFinite
        for name, (tap, parts) in (request.taps or {}).items():
            if tap.in_head:
                parts += [row.taps[name] for row in rows]
            else:
                parts.append(tap.part(output.taps[name], needed, len(request.tokens)))
        request.collect(results)


def next_token_row(
    request: Request, token_index: int, drafts: Sequence[int], vocab_size: int, *, logits: bool = True
) -> SamplingRow:
    """The row that chooses the token that follows the request's tokens and `drafts`.

    Without `logits`, the row returns none even if the request needs them.
    """
    params, position = request.params, len(request.tokens) + len(drafts)
    sampling = None
    if params.temperature:
        noise = request.noise(position, vocab_size)
        sampling = Sampling(params.temperature, params.top_k, params.top_p, params.min_p, noise)
    too_soon = position - request.prompt_length < params.min_new_tokens
    return SamplingRow(
        token_index,
        sampling,
        params.repetition_penalty,
        [*request.tokens, *drafts] if params.repetition_penalty != 1 else (),
        params.banned + params.eos if too_soon else params.banned,
        logits and (params.logprobs is not None or bool(params.processors)),
        adapter=request.adapter,
        forbidden=request.constraint.forbidden(drafts) if request.constraint else None,
    )
