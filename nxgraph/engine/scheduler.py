"""Continuous batching: which requests' tokens make up each step."""

from __future__ import annotations

import traceback
from collections.abc import Hashable, Sequence
from typing import NamedTuple, Protocol

from nxgraph.engine.cache.manager import KVCache, Row
from nxgraph.engine.request import Request
from nxgraph.engine.stepping import NotFinite, Work, run_step
from nxgraph.engine.waiting import WaitingQueue
from nxgraph.errors import Error
from nxgraph.programs.programs import Window
from nxgraph.runner import Runner

MOST_DRAFTS = 7
_DRAFTING_TOKENS = 32  # a step this large is bound by arithmetic, so wrong drafts would only cost
# What the cache may take of the host's memory before requests need more. Growing a real buffer compiles.
_FIRST_LAZY_BYTES, _FIRST_RESIDENT_BYTES = 2**29, 2**26


class Drafter(Protocol):
    def propose(self, room: dict[Request, int]) -> dict[Request, list[int]]:
        """Guess up to `room[request]` next tokens of each request."""

    def forget(self, request: Request) -> None: ...

    def close(self) -> None: ...


class _Blocked(NamedTuple):
    """A request that did not fit, and how many pages each pool must have available before it can."""

    request: Request
    pages: dict[Window, int]


class Scheduler:
    """Not thread-safe: `Engine` gives it a thread of its own. The cache keeps within `memory` bytes."""

    def __init__(
        self, runner: Runner, drafter: Drafter | None = None, *, reuse: bool = True, memory: int | None = None
    ) -> None:
        self.runner, self.drafter, self._reuse = runner, drafter, reuse
        self._buckets, self._needs = runner.programs.buckets, runner.programs.definition.needs
        limits = runner.programs.limits
        self._capacity = limits.kv_tokens if memory is None else runner.programs.tokens_within(memory)
        self.max_length = min(limits.max_length, self._capacity)
        self.waiting = WaitingQueue()
        self.running: list[Request] = []  # oldest first
        self.paused: set[Request] = set()  # streams that nobody reads
        self.kept: dict[Request, None] = {}  # not running, but holding pages until another needs them
        self._blocked: _Blocked | None = None
        self.cache = self._empty_cache()
        self._resize()

    def _empty_cache(self) -> KVCache:
        programs = self.runner.programs
        sizes = limits = programs.sizes_for(self._capacity)
        if programs.platform.host_memory:
            first = _FIRST_LAZY_BYTES if programs.platform.lazy_memory else _FIRST_RESIDENT_BYTES
            sizes = programs.sizes_for(programs.tokens_within(first))
        return KVCache(programs.page_size, sizes, limits, reuse=self._reuse)

    def _resize(self) -> None:
        self.runner.resize({window: pool.size for window, pool in self.cache.pools.items()})

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request, caller: Hashable = None) -> None:
        """Queue a request. Different callers take turns."""
        if request.reads or request.budget:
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
        if request.row:
            self._evict(request)

    def cancel(self, request: Request, error: BaseException | None = None) -> None:
        """End a request, if it has not ended, and free its pages."""
        self.remove(request)
        if not request.ended:
            self._finish(request, error or Error("the request was cancelled"))

    def close(self) -> None:
        for request in [*self.running, *self.waiting, *self.paused, *self.kept]:
            self.cancel(request, Error("the model was closed"))
        if self.drafter:
            self.drafter.close()
        self.runner.close()

    def _evict(self, request: Request) -> None:
        if request.row:
            self.cache.release(request.row)
        request.row = None
        self.kept.pop(request, None)
        if request in self.running:
            self.running.remove(request)

    def _keep(self, request: Request) -> None:
        self.running.remove(request)
        self.kept[request] = None

    def _finish(self, request: Request, error: BaseException | None = None) -> None:
        if request.keep and request.row and not error:
            self._keep(request)
        else:
            self._evict(request)
        if self.drafter:
            self.drafter.forget(request)
        request.end(error)

    def step(self) -> None:
        """Give each decoding request a token, and prefill a chunk of the others."""
        try:
            decoding = self._plan_decoding()
            if self._buckets.chunks:
                self._run(decoding)
                self._run(self._plan_prefill([], self._buckets.chunks[-1], most=1), chunk=True)
            else:
                self._run(self._plan_prefill(decoding, self._buckets.steps[-1], most=self._buckets.steps[-1]))
        except BaseException as error:  # a Rust library's panic is no Exception, and callers must hear of it
            # The pools were given to the program that failed, so nothing in them can be trusted.
            traceback.clear_frames(error.__traceback__)  # or whoever keeps the error keeps their memory
            for request in list(self.running or self.waiting):
                self.cancel(request, error)
            for request in list(self.kept):
                self._evict(request)
            self.cache, self.runner.pools = self._empty_cache(), []

    def _plan_decoding(self) -> list[Work]:
        for request in [request for request in self.running if self._outgrew_regime(request)]:
            self._preempt(request)
        plan: list[Work] = []
        for request in [request for request in self.running if request.pending == 1]:
            if request.row and self._reserve(request, request.row, 1, plan):
                plan.append(Work(request, request.row, 1, []))
        room = min(self._buckets.steps[-1], _DRAFTING_TOKENS) - len(plan)
        if self.drafter and plan and (each := min(room // len(plan), MOST_DRAFTS)) > 0:
            drafts = self.drafter.propose(
                {work.request: self._room_to_draft(work.request, each) for work in plan}
            )
            for request, row, _, guesses in plan:
                if drafts.get(request) and self.cache.reserve(
                    row, len(request.tokens) + len(drafts[request])
                ):
                    guesses += drafts[request]
        return plan

    def _room_to_draft(self, request: Request, most: int) -> int:
        length = len(request.tokens)
        before_restart = [limit - length for limit in self._needs.restarts if limit >= length]
        return 0 if request.reads else min(most, request.budget - 1, *before_restart)

    def _plan_prefill(self, plan: list[Work], size: int, most: int) -> list[Work]:
        """Add up to `most` requests' prompts to `plan`, until it has `size` tokens."""
        used, decoding = sum(work.own + len(work.drafts) for work in plan), len(plan)
        unfinished = [request for request in self.running if request.pending > 1]
        while used < size and len(plan) < most:
            request = unfinished.pop(0) if unfinished else self._admit(size)
            if not request or not request.row:
                break
            count = min(request.pending, size - used)
            if not self._reserve(request, request.row, count, plan):
                break
            plan.append(Work(request, request.row, count, []))
            used += count
        if len(plan) > decoding:
            self._blocked = None  # these prompts may publish pages that the blocked one can share
        if len(plan) > decoding and not self._buckets.chunks:
            last = plan[-1]
            if (count := last.own - used + self._buckets.trimmed(used)) > 0:
                plan[-1] = last._replace(own=count)
        return plan

    def _outgrew_regime(self, request: Request) -> bool:
        return any(request.horizon <= limit < len(request.tokens) for limit in self._needs.restarts)

    def _admit(self, chunk: int) -> Request | None:
        if not self.waiting or len(self.running) >= self.runner.programs.limits.max_batch:
            return None
        request = self.waiting.peek()
        if self._outgrew_regime(request):
            self._evict(request)
            request.horizon = len(request.tokens)
        if not request.row and not self._open(request, chunk):
            return None
        self.waiting.pop()
        self.kept.pop(request, None)
        self.running.append(request)
        return request

    def _still_blocked(self, request: Request) -> bool:
        """Whether opening the request's row, which hashes its whole prompt, would be in vain again."""
        if not self._blocked or self._blocked.request is not request or not self.running or self.kept:
            return False
        return any(self.cache.pools[w].available < pages for w, pages in self._blocked.pages.items())

    def _open(self, request: Request, chunk: int) -> bool:
        """Give the request a row if its whole prompt fits. Otherwise it would only be preempted."""
        if self._still_blocked(request):
            return False
        regime = [request.horizon > limit for limit in sorted(self._needs.restarts)]
        drift = [max(request.horizon, limit) for limit in sorted(self._needs.drifts)]
        parent = request.parent.row if request.parent else None
        row = self.cache.open(request.tokens, repr((regime, drift)).encode(), request.skippable, parent)
        while (lacking := self.cache.shortfall(row, chunk)) and self.kept:
            self._evict(next(iter(self.kept)))
        if lacking and self.running:
            self.cache.release(row)
            self._blocked = _Blocked(
                request, {w: self.cache.pools[w].available + lacking[w] for w in lacking}
            )
            return False
        request.row, request.parent = row, None
        return True

    def _reserve(self, request: Request, row: Row, count: int, plan: Sequence[Work]) -> bool:
        """Find pages, at the cost of kept requests and then of the youngest, which may be this one."""
        while not self.cache.reserve(row, row.computed + count):
            if self.kept:
                self._evict(next(iter(self.kept)))
                continue
            assert len(self.running) > 1, "the cache holds any one request"
            planned = {work.request for work in plan}
            self._preempt(next(other for other in reversed(self.running) if other not in planned))
            if not request.row:
                return False
        return True

    def _preempt(self, request: Request) -> None:
        self._evict(request)
        self.waiting.resume(request, first=True)

    def _run(self, plan: Sequence[Work], *, chunk: bool = False) -> None:
        if not plan:
            return
        self._resize()
        while self.cache.copies:
            self.runner.copy_page(self.cache.copies.pop(0))
        lengths = [len(work.request.tokens) for work in plan]
        failures = run_step(self.runner, plan, chunk=chunk)
        for (request, row, own, _), length in zip(plan, lengths, strict=True):
            if request in failures:
                self._fail(request, row, failures[request])
                continue
            accepted_drafts = max(0, len(request.tokens) - length - 1)
            self.cache.commit(
                row, row.computed + own + accepted_drafts, slack=(MOST_DRAFTS + 1) * request.keep
            )
            if request.finish_reason:
                self._finish(request)
            elif request.unread:
                self._keep(request)
                self.paused.add(request)

    def _fail(self, request: Request, row: Row, error: Exception) -> None:
        if isinstance(error, NotFinite):
            # Within a chunk, a NaN can spread to earlier tokens, and so to pages that others share.
            self.cache.withdraw(row)
            if row.borrowed:
                request.may_borrow = False
                return self._preempt(request)
        self._finish(request, error)
