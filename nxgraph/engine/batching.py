"""Turning the scheduled requests into a `Batch`, and giving each its part of the step's output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nxgraph.engine import host_sampling
from nxgraph.engine.cache.manager import CachedSequence
from nxgraph.engine.request import Request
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
        return Chunk(token_ids, start, request.rope_length, tables, states, request.adapter, request.edits)

    @property
    def _generates(self) -> bool:
        """Whether the step chooses the request's next token."""
        request = self.request
        return request.budget > 0 and self.sequence.num_computed + self.num_tokens == len(request.tokens)

    def _unread(self) -> range:
        """The positions of the chunk's own tokens whose results the request has yet to read."""
        start = self.sequence.num_computed
        return range(max(start, self.request.read_from), start + self.num_tokens)

    def _reading_rows(self) -> range:
        """The positions that need the head for reading alone. A row that generates gives its taps too."""
        request, unread = self.request, self._unread()
        needs_all = request.reads == "logits" or any(tap.in_head for tap, _ in request.taps.values())
        stop = unread.stop if needs_all else min(unread.stop, request.num_scored)
        return range(unread.start, min(stop, unread.stop - self._generates))

    def sampling_rows(self, offset: int, vocab_size: int) -> list[SamplingRow]:
        """The rows that the head must compute for this request, whose chunk starts at `offset`."""
        request = self.request
        if self.pending is not None:
            return [next_token_row(request, offset, [self.pending], vocab_size)]
        rows = []
        if request.is_reading:
            shift = offset - self.sequence.num_computed
            wanted = request.reads == "logits"
            rows = [
                SamplingRow(
                    n + shift, return_logits=wanted, scored=request.scored(n), adapter=request.adapter
                )
                for n in self._reading_rows()
            ]
        if self._generates:
            last = offset + self.num_tokens - 1
            rows += [
                next_token_row(request, last + n, self.drafts[:n], vocab_size)
                for n in range(len(self.drafts) + 1)
            ]
        return rows

    def deliver(self, output: StepOutput, offset: int, rows: Sequence[RowOutput]) -> None:
        """Give the request its results. Raises `NotFinite`, or whatever the request's callbacks raise."""
        request = self.request
        if not request.is_reading:
            return self._accept(rows)
        unread, length, count = self._unread(), len(request.tokens), len(self._reading_rows())
        shift = offset - self.sequence.num_computed
        if not request.allows_nan and any(row.token == NOT_FINITE for row in rows):
            raise NotFinite
        if request.reads and unread:
            self._collect(output, range(unread.start + shift, unread.stop + shift), rows)
        for row in rows[:count]:
            if row.scores:
                request.add_score(row.scores)
        self._accept(rows[count:])
        stop = unread.stop + max(0, len(request.tokens) - length - 1)  # with the drafts that were accepted
        tokens = range(unread.start + shift, stop + shift)
        for name, (tap, parts) in request.taps.items() if tokens else ():
            if parts and not tap.layout:  # It is the same at every token.
                continue
            if tap.in_head:
                parts += [row.taps[name] for row in rows[: len(tokens)]]
            else:
                parts.append(tap.part(output.taps[name], tokens, stop))
        request.read_from = max(request.read_from, stop)
        if not request.params.max_new_tokens and (request.read_from == length or not request.is_reading):
            request.finish_reason = "length"

    def _accept(self, rows: Sequence[RowOutput]) -> None:
        request = self.request
        for n, (token, logits, _, _) in enumerate(rows):
            if n and (request.finish_reason or request.tokens[-1] != self.drafts[n - 1]):
                break
            if token == NOT_FINITE:
                raise NotFinite
            if request.params.processors and logits is not None:
                token = host_sampling.choose(request, logits)
            request.accept(token, logits)

    def _collect(self, output: StepOutput, tokens: range, rows: Sequence[RowOutput]) -> None:
        if self.request.reads == "logits":
            return self.request.collect([row.logits for row in rows])
        assert output.hidden is not None
        hidden = output.hidden[tokens.start : tokens.stop]
        if not (self.request.allows_nan or np.isfinite(hidden).all()):
            raise NotFinite
        self.request.collect(hidden)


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
        [*request.known_prompt, *request.new_tokens, *drafts] if params.repetition_penalty != 1 else (),
        params.banned + params.eos if too_soon else params.banned,
        logits and (params.logprobs is not None or bool(params.processors)),
        adapter=request.adapter,
        forbidden=request.constraint.forbidden(drafts) if request.constraint else None,
    )
