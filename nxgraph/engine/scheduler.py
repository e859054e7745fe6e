"""Continuous batching: which requests' tokens make up each step."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from nxgraph.engine.controls import Choice
from nxgraph.engine.kv_cache import KVCache, Row
from nxgraph.engine.request import Request
from nxgraph.engine.runner import Hidden, Piece, Runner
from nxgraph.errors import Error
from nxgraph.nn.sampling import NOT_FINITE

MOST_DRAFTS = 7
_DRAFTING_TOKENS = 32  # a step this large is bound by arithmetic, so wrong drafts would only cost
# What the cache may take of the host's memory before requests need more. Growing a real buffer compiles.
_FIRST_LAZY_BYTES, _FIRST_RESIDENT_BYTES = 2**29, 2**26


class Drafter(Protocol):
    def propose(self, room: dict[Request, int]) -> dict[Request, list[int]]:
        """Guess up to `room[request]` next tokens of each request."""

    def forget(self, request: Request) -> None: ...

    def close(self) -> None: ...


class _Work(NamedTuple):
    """A request's part in a step: `count` of its own tokens, then the guesses."""

    request: Request
    row: Row
    count: int  # type: ignore[assignment]
    drafts: list[int]


class Scheduler:
    """Not thread-safe: `Engine` gives it a thread of its own."""

    def __init__(self, runner: Runner, drafter: Drafter | None = None, *, reuse: bool = True) -> None:
        self.runner, self.drafter, self._reuse = runner, drafter, reuse
        self._buckets, self._needs = runner.programs.buckets, runner.programs.definition.needs
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: list[Request] = []  # oldest first
        self.kept: dict[Request, None] = {}
        self.cache = self._empty_cache()
        self._resize()

    def _empty_cache(self) -> KVCache:
        programs = self.runner.programs
        sizes, platform = programs.pool_sizes, programs.platform
        if platform.host_memory:
            first = _FIRST_LAZY_BYTES if platform.lazy_memory else _FIRST_RESIDENT_BYTES
            tokens = first // max(1, programs.token_bytes * platform.target.tp)
            sizes = dict.fromkeys(sizes, 2 + programs.pages(tokens))
        return KVCache(programs.page_size, sizes, programs.pool_sizes, reuse=self._reuse)

    def _resize(self) -> None:
        self.runner.resize({window: pool.size for window, pool in self.cache.pools.items()})

    @property
    def busy(self) -> bool:
        return bool(self.running or self.waiting)

    def add(self, request: Request) -> None:
        if request.reads or request.budget:
            self.waiting[request] = None
        else:
            request.finish_reason = "length"
            self._finish(request)

    def cancel(self, request: Request, error: BaseException | None = None) -> None:
        """End a request, if it has not ended, and free its pages."""
        self.waiting.pop(request, None)
        self._evict(request)
        if not request.done.done():
            self._finish(request, error or Error("the request was cancelled"))

    def close(self) -> None:
        for request in [*self.running, *self.waiting, *self.kept]:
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

    def _finish(self, request: Request, error: BaseException | None = None) -> None:
        if request.keep and request.row and not error:
            self.running.remove(request)
            self.kept[request] = None
        else:
            self._evict(request)
        if self.drafter:
            self.drafter.forget(request)
        request.parent = request.watch = None
        if error:
            request.done.set_exception(error)
        else:
            request.done.set_result(None)

    def step(self) -> None:
        """Give each decoding request a token, and prefill a chunk of the others."""
        try:
            decoding = self._plan_decoding()
            if self._buckets.chunks:
                self._run(decoding)
                self._run(self._plan_prefill([], self._buckets.chunks[-1], most=1), chunk=True)
            else:
                self._run(self._plan_prefill(decoding, self._buckets.steps[-1], most=self._buckets.steps[-1]))
        except Exception as error:
            # The pools were given to the program that failed, so nothing in them can be trusted.
            for request in [*self.running, *self.kept] if self.running else [*self.waiting]:
                self.cancel(request, error)
            self.cache, self.runner.pools = self._empty_cache(), []

    def _plan_decoding(self) -> list[_Work]:
        for request in [request for request in self.running if self._outgrew_regime(request)]:
            self._preempt(request)
        plan: list[_Work] = []
        for request in [request for request in self.running if request.pending == 1]:
            if request.row and self._reserve(request, request.row, 1, plan):
                plan.append(_Work(request, request.row, 1, []))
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

    def _plan_prefill(self, plan: list[_Work], size: int, most: int) -> list[_Work]:
        """Add up to `most` requests' prompts to `plan`, until it has `size` tokens."""
        used, decoding = sum(work.count + len(work.drafts) for work in plan), len(plan)
        unfinished = [request for request in self.running if request.pending > 1]
        while used < size and len(plan) < most:
            request = unfinished.pop(0) if unfinished else self._admit(size - used)
            if not request or not request.row:
                break
            count = min(request.pending, size - used)
            if not self._reserve(request, request.row, count, plan):
                break
            plan.append(_Work(request, request.row, count, []))
            used += count
        if len(plan) > decoding and not self._buckets.chunks:
            last = plan[-1]
            if (count := last.count - used + self._buckets.trimmed(used)) > 0:
                plan[-1] = last._replace(count=count)
        return plan

    def _outgrew_regime(self, request: Request) -> bool:
        return any(request.horizon <= limit < len(request.tokens) for limit in self._needs.restarts)

    def _admit(self, room: int) -> Request | None:
        if not self.waiting or len(self.running) >= self.runner.programs.limits.max_batch:
            return None
        request = next(iter(self.waiting))
        if self._outgrew_regime(request):
            request.horizon = len(request.tokens)
        regime = [request.horizon > limit for limit in sorted(self._needs.restarts)]
        drift = [max(request.horizon, limit) for limit in sorted(self._needs.drifts)]
        reusable = request.read_from if request.reads else len(request.tokens) - 1
        row = self.cache.open(
            request.tokens, repr((regime, drift)).encode(), reusable, request.parent and request.parent.row
        )
        # Starting a prompt that cannot finish would only have it preempted. Windows free pages on the way.
        end = (
            len(request.tokens)
            if self.runner.programs.windows == [None]
            else min(len(request.tokens), row.computed + room)
        )
        if self.running and not self.kept and not self.cache.fits(row, end):
            self.cache.release(row)
            return None
        del self.waiting[request]
        self.running.append(request)
        request.row, request.parent = row, None
        return request

    def _reserve(self, request: Request, row: Row, count: int, plan: Sequence[_Work]) -> bool:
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
        self.waiting[request] = None
        self.waiting.move_to_end(request, last=False)

    def _run(self, plan: Sequence[_Work], *, chunk: bool = False) -> None:
        if not plan:
            return
        self._resize()
        while self.cache.copies:
            self.runner.copy_page(self.cache.copies.pop(0))
        pieces = [
            Piece(row, request.tokens[row.computed : row.computed + count] + drafts, request.horizon)
            for request, row, count, drafts in plan
        ]
        tokens = sum(len(piece.ids) for piece in pieces)
        length = max(piece.row.computed + len(piece.ids) for piece in pieces)
        bucket = (self._buckets.chunk if chunk and tokens > 1 else self._buckets.step)(tokens, length)
        self._deliver(plan, self.runner.step(bucket, pieces))

    def _deliver(self, plan: Sequence[_Work], hidden: Hidden) -> None:
        choices, at, ends = list[Choice](), 0, [work.row.computed + work.count for work in plan]
        for (request, row, count, drafts), end in zip(plan, ends, strict=True):
            unread = range(at + max(0, request.read_from - row.computed), at + count)
            if request.reads == "hidden":
                self._collect_hidden(request, hidden, unread)
            elif request.reads:
                choices += [Choice(request, pick) for pick in unread]
            elif end == len(request.tokens):
                choices += [Choice(request, at + count - 1 + n, drafts[:n]) for n in range(len(drafts) + 1)]
            at += count + len(drafts)
        before = [len(work.request.tokens) for work in plan]
        self._choose(hidden, choices)
        for (request, row, _, _), end, length in zip(plan, ends, before, strict=True):
            if request.row:
                accepted_drafts = max(0, len(request.tokens) - length - 1)
                self.cache.commit(row, end + accepted_drafts, slack=MOST_DRAFTS + 1 if request.keep else 0)
                if request.finish_reason:
                    self._finish(request)

    def _collect_hidden(self, request: Request, hidden: Hidden, rows: range) -> None:
        states = self.runner.backend.get(hidden.buffer)[rows.start : rows.stop]
        if np.isfinite(states).all():
            request.collect(states)
        else:
            self._finish(request, self._not_finite("hidden states"))

    def _choose(self, hidden: Hidden, choices: Sequence[Choice]) -> None:
        most, outcomes = self._buckets.heads[-1], []
        for start in range(0, len(choices), most):
            batch = choices[start : start + most]
            wanted = [bool(c.request.reads) or c.request.settings.logprobs is not None for c in batch]
            tokens, logits = self.runner.choose(hidden, batch, logits=any(wanted))
            for n, (choice, token) in enumerate(zip(batch, tokens, strict=True)):
                own = logits[n] if logits is not None and wanted[n] else None
                if own is not None and choice.request.reads and token != NOT_FINITE:
                    choice.request.collect(own[None])
                else:
                    outcomes.append((choice, choice.position, token, own))
        # Only now may requests grow, as a choice's draws and marks follow from its request's tokens.
        for (request, _, drafts), position, token, own in outcomes:
            on_track = len(request.tokens) == position and (not drafts or request.tokens[-1] == drafts[-1])
            if request.row and on_track and not request.finish_reason:
                try:
                    if token == NOT_FINITE:
                        raise self._not_finite("logits")
                    request.accept(token, own)
                except Exception as error:
                    self._finish(request, error)

    def _not_finite(self, what: str) -> Error:
        dtype = self.runner.programs.definition.manifest.dtype
        advice = (
            "check its weights" if dtype == np.float32 else f'it may overflow {dtype}: try dtype="float32"'
        )
        return Error(f"the model's {what} are not finite for this prompt: {advice}")
