"""Continuous batching: deciding which requests' tokens make up each step. It needs no model."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from nxgraph.engine.batching import NotFinite, ScheduledSequence
from nxgraph.engine.cache.manager import CachedSequence, KVCacheManager
from nxgraph.engine.request import Request
from nxgraph.engine.waiting import WaitingQueue
from nxgraph.errors import Error
from nxgraph.graph.dtypes import DType, float32
from nxgraph.nn.state import Policy
from nxgraph.programs.batch import Batch, SamplingRow, StepOutput, pending
from nxgraph.programs.buckets import Buckets

MOST_DRAFTS = 7
DRAFTING_TOKENS = 32  # A step this large is bound by arithmetic, so wrong drafts would only cost time.


class Drafter(Protocol):
    def propose(self, room: dict[Request, int]) -> dict[Request, list[int]]:
        """Propose up to `room[request]` next tokens of each request."""

    def timed(self, batch: Batch, seconds: float) -> None:
        """Hear how long a step took."""
        return None

    def forget(self, request: Request) -> None: ...

    def close(self) -> None: ...


class _Blocked(NamedTuple):
    """A request that did not fit, and how many pages each pool must have available before it can."""

    request: Request
    pages: dict[Policy, int]


class _InFlight(NamedTuple):
    """A sequence in a step that is under way: where its tokens start, and its sampling rows."""

    scheduled: ScheduledSequence
    offset: int
    rows: slice


class Scheduler:
    """Chooses the tokens of each step, and gives the requests their results.

    Each batch needs a call of `update`, in order, or one of `reset`. `schedule` waits until all have had it.
    """

    def __init__(
        self,
        cache: KVCacheManager,
        buckets: Buckets,
        vocab_size: int,
        dtype: DType = float32,
        drafter: Drafter | None = None,
    ) -> None:
        self.cache, self.drafter = cache, drafter
        self._buckets, self._vocab_size, self._dtype = buckets, vocab_size, dtype
        self.waiting = WaitingQueue()
        self.running: list[Request] = []  # oldest first
        self.paused: set[Request] = set()  # streams that nobody reads
        self.kept: dict[Request, None] = {}  # not running, but holding pages until another needs them
        self._blocked: _Blocked | None = None
        self._prefill_is_next = False
        self._steps: deque[dict[Request, _InFlight]] = deque()  # those under way, oldest first

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting or self._steps)

    def add(self, request: Request, caller: Hashable = None) -> None:
        """Queue a request. Different callers take turns."""
        if request.is_reading or request.budget:
            self.waiting.add(request, caller)
        else:
            request.finish_reason = "length"
            self._finish(request)

    def resume(self, request: Request) -> None:
        """Queue a request again, if it is paused."""
        if request in self.paused:
            self.paused.remove(request)
            self.waiting.resume(request, first=False)

    def remove(self, request: Request) -> None:
        """Stop scheduling a request and free its pages, without ending it."""
        self.waiting.discard(request)
        self.paused.discard(request)
        if request.sequence:
            self._evict(request)

    def cancel(self, request: Request, error: BaseException | None = None) -> None:
        """End a request, if it has not ended, and free its pages."""
        self.remove(request)
        if not request.ended:
            self._finish(request, error or Error("the request was cancelled"))

    def close(self) -> None:
        for request in [*self.running, *self.waiting, *self.paused, *self.kept]:
            self.cancel(request, Error("the model was closed"))
        self._steps.clear()
        if self.drafter:
            self.drafter.close()

    def _evict(self, request: Request) -> None:
        if request.sequence:
            self.cache.release(request.sequence)
        request.sequence = None
        self._drop_results(request)
        self.kept.pop(request, None)
        if request in self.running:
            self.running.remove(request)

    def _shrink_kept(self) -> None:
        """Free the kept requests' earlier recurrent states. If they have none, evict the oldest request."""
        if not any([self.cache.drop_history(each.sequence) for each in self.kept if each.sequence]):
            self._evict(next(iter(self.kept)))

    def _drop_results(self, request: Request) -> None:
        """Ignore what the steps under way compute for this request."""
        for step in self._steps:
            step.pop(request, None)

    def _keep(self, request: Request) -> None:
        self._drop_results(request)
        self.running.remove(request)
        self.kept[request] = None

    def _finish(self, request: Request, error: BaseException | None = None) -> None:
        if request.keep and request.sequence and not error:
            self._keep(request)
        else:
            self._evict(request)
        if self.drafter:
            self.drafter.forget(request)
        request.end(error)

    def schedule(self) -> Batch | None:
        """Give each decoding request a token, and prefill a chunk of the others.

        Where prompts need steps of their own, the two kinds of step take turns.
        """
        buckets = self._buckets
        if self.cache.rope.recompute:
            for request in [request for request in self.running if self._is_stale(request)]:
                self._preempt(request)
        if not buckets.prefill_sizes:
            size = buckets.step_sizes[-1]
            return self._batch(self._schedule_prefill(self._schedule_decoding(), size, most=size), False)
        for is_prefill in (self._prefill_is_next, not self._prefill_is_next):
            if is_prefill:
                scheduled = self._schedule_prefill([], buckets.prefill_sizes[-1], most=1)
            else:
                scheduled = self._schedule_decoding()
            if scheduled:
                self._prefill_is_next = not is_prefill
                return self._batch(scheduled, is_prefill)
        return None

    def schedule_ahead(self) -> Batch | None:
        """The decode step that follows the one under way, if it needs nothing from the host but its tokens.

        A request that stops in the meantime wastes its place in that step.
        """
        (step,) = self._steps
        if self.drafter or len(step) < len(self.running) or not all(map(self._can_run_ahead, step)):
            return None
        scheduled = [
            each._replace(pending=pending(offset))
            for each, offset, _ in step.values()
            if each.request.budget > 1
        ]
        if self.waiting:
            is_full = len(step) == self._buckets.max_batch or self._still_blocked(self.waiting.peek())
            if len(scheduled) < len(step) or not is_full:
                return None
        fits = all(self.cache.reserve_ahead(each.sequence) for each in scheduled)
        return self._batch(scheduled, False) if fits else None

    def _can_run_ahead(self, request: Request) -> bool:
        params = request.params
        needs_tokens = request.constraint or params.processors or params.repetition_penalty != 1
        needs_host = request.reads or request.taps or request.was_late or needs_tokens
        return not needs_host and request.num_uncomputed == self.cache.rope.room(len(request.tokens), 1) == 1

    def update(self, output: StepOutput) -> None:
        """Give the requests of the oldest batch their results, and end those that have finished."""
        for scheduled, offset, rows in self._steps.popleft().values():
            request, sequence, num_tokens, *_ = scheduled
            length = len(request.tokens)
            request.was_late = rows.start in output.late_rows
            if request.was_late:
                self._drop_results(request)
            try:
                scheduled.deliver(output, offset, output.rows[rows])
            except NotFinite:
                self._fail_not_finite(scheduled)
                continue
            except Exception as error:
                self._finish(request, error)
                continue
            accepted_drafts = max(0, len(request.tokens) - length - 1)
            computed = sequence.num_computed + num_tokens + accepted_drafts
            ahead = sum([request in step for step in self._steps])
            self.cache.commit(sequence, computed, slack=MOST_DRAFTS + 1 if request.keep else 0, ahead=ahead)
            if request.finish_reason:
                self._finish(request)
            elif request.unread:
                self._keep(request)
                self.paused.add(request)

    def refuse_taps(self, error: BaseException | None) -> None:
        """Take back the newest batch, which has not run. Its requests with taps or edits fail."""
        for request in self._steps.pop():
            if request.taps or request.edits:
                self.cancel(request, error)
            else:
                self._preempt(request)

    def reset(self, error: BaseException) -> None:
        """Fail the requests of a step that has failed, and forget everything in the cache."""
        # If scheduling itself failed with nothing running, the waiting requests would only fail it again.
        for request in list(self.running if self._steps else self.running or self.waiting):
            self.cancel(request, error)
        for request in list(self.kept):
            self._evict(request)
        self._steps.clear()
        self.cache.clear()

    def _batch(self, scheduled: Sequence[ScheduledSequence], is_prefill: bool) -> Batch | None:
        if not scheduled:
            return None
        chunks, rows, num_tokens, step = [], list[SamplingRow](), 0, dict[Request, _InFlight]()
        self._steps.append(step)
        # The CPU kernels multiply neighbouring tokens together if they have one adapter.
        for each in sorted(scheduled, key=lambda each: each.request.adapter):
            chunks.append(chunk := each.chunk())
            own = each.sampling_rows(num_tokens, self._vocab_size)
            step[each.request] = _InFlight(each, num_tokens, slice(len(rows), len(rows) + len(own)))
            rows += own
            num_tokens += len(chunk.token_ids)
        readers = [each.request for each in scheduled if each.request.reads or each.request.taps]
        counts = [len(chunk.token_ids) for chunk in chunks]
        lengths = [chunk.start + count for chunk, count in zip(chunks, counts, strict=True)]
        return Batch(
            self._buckets.prefill(num_tokens, lengths[0])
            if is_prefill
            else self._buckets.step_for(lengths, counts),
            chunks,
            rows,
            self.cache.pool_sizes(),
            self.cache.take_copies(),
            return_hidden=any(request.reads == "hidden" for request in readers),
            taps=tuple(sorted({name for request in readers for name in request.taps})),
        )

    def _schedule_decoding(self) -> list[ScheduledSequence]:
        scheduled: list[ScheduledSequence] = []
        for request in [request for request in self.running if request.num_uncomputed == 1]:
            if request.sequence and self._reserve(request, request.sequence, 1, scheduled):
                scheduled.append(ScheduledSequence(request, request.sequence, 1, []))
        room = min(self._buckets.step_sizes[-1], DRAFTING_TOKENS) - len(scheduled)
        if self.drafter and scheduled and (most := min(room // len(scheduled), MOST_DRAFTS)) > 0:
            drafts = self.drafter.propose(
                {each.request: self._room_to_draft(each.request, most) for each in scheduled}
            )
            for request, sequence, _, own_drafts, _ in scheduled:
                tokens = drafts.get(request, [])
                if tokens and request.constraint:
                    tokens = tokens[: request.constraint.num_valid(tokens)]
                if tokens and self.cache.reserve(sequence, len(request.tokens) + len(tokens)):
                    own_drafts += tokens
        return scheduled

    def _room_to_draft(self, request: Request, most: int) -> int:
        return (
            0
            if not request.budget or request.isolated
            else self.cache.rope.room(len(request.tokens), min(most, request.budget - 1))
        )

    def _schedule_prefill(
        self, scheduled: list[ScheduledSequence], size: int, most: int
    ) -> list[ScheduledSequence]:
        """Add up to `most` requests' prompts to `scheduled`, until it has `size` tokens."""
        used, decoding = sum(each.num_tokens + len(each.drafts) for each in scheduled), len(scheduled)
        unfinished = [request for request in self.running if request.num_uncomputed > 1]
        while used < size and len(scheduled) < most:
            request = unfinished.pop(0) if unfinished else self._admit(size)
            if not request or not request.sequence:
                break
            count = min(request.num_uncomputed, size - used)
            if self._buckets.prefill_sizes:  # Such a step stores a recurrent state only at its end.
                count = self.cache.until_snapshot(request.sequence, count)
            if not self._reserve(request, request.sequence, count, scheduled):
                break
            scheduled.append(ScheduledSequence(request, request.sequence, count, []))
            used += count
        if len(scheduled) > decoding:
            self._blocked = None  # these prompts may publish pages that the blocked one can share
        return scheduled

    def _is_stale(self, request: Request) -> bool:
        return self.cache.rope.is_stale(request.rope_length, len(request.tokens))

    def _admit(self, chunk: int) -> Request | None:
        if not self.waiting or len(self.running) >= self._buckets.max_batch:
            return None
        request = self.waiting.peek()
        if self._is_stale(request):
            self._evict(request)
            request.rope_length = len(request.tokens)
        if not request.sequence and not self._open(request, chunk):
            return None
        self.waiting.pop()
        self.kept.pop(request, None)
        self.running.append(request)
        return request

    def _still_blocked(self, request: Request) -> bool:
        """Whether the request still cannot fit. This avoids hashing its whole prompt at every step."""
        if not self._blocked or self._blocked.request is not request or not self.running or self.kept:
            return False
        return any(self.cache.pools[p].available < pages for p, pages in self._blocked.pages.items())

    def _open(self, request: Request, chunk: int) -> bool:
        """Give the request a sequence if its whole prompt fits. Otherwise it would only be preempted."""
        if self._still_blocked(request):
            return False
        parent = request.parent.sequence if request.parent else None
        sequence = self.cache.open(
            request.tokens,
            request.rope_length,
            request.num_reusable,
            parent,
            keep=request.keep,
            salt=request.cache_salt,
        )
        while (lacking := self.cache.shortfall(sequence, chunk)) and self.kept:
            self._shrink_kept()
        if lacking and self.running:
            self.cache.release(sequence)
            self._blocked = _Blocked(
                request, {p: self.cache.pools[p].available + lacking[p] for p in lacking}
            )
            return False
        request.sequence, request.parent = sequence, None
        if request.started_at is None:
            request.started_at, request.cached_tokens = time.perf_counter(), sequence.num_computed
        return True

    def _reserve(
        self, request: Request, sequence: CachedSequence, count: int, scheduled: Sequence[ScheduledSequence]
    ) -> bool:
        """Reserve pages, evicting kept requests and then preempting the youngest, which may be this one."""
        while not self.cache.reserve(sequence, sequence.num_computed + count):
            if self.kept:
                self._shrink_kept()
                continue
            assert len(self.running) > 1, "the cache holds any one request"
            planned = {each.request for each in scheduled}
            self._preempt(next(other for other in reversed(self.running) if other not in planned))
            if not request.sequence:
                return False
        return True

    def _preempt(self, request: Request) -> None:
        self._evict(request)
        self.waiting.resume(request, first=True)

    def _fail_not_finite(self, scheduled: ScheduledSequence) -> None:
        request, sequence, _, drafts, _ = scheduled
        # Within a chunk, a NaN can spread to earlier tokens, and so to pages that others share.
        self.cache.unpublish(sequence)
        if sequence.reused_prefix or drafts:
            request.isolated = True
            return self._preempt(request)
        overflow = f'it may overflow {self._dtype}: try dtype="float32"'
        advice = "check its weights" if self._dtype == float32 else overflow
        self._finish(request, Error(f"the model's output is not finite for this prompt: {advice}"))
