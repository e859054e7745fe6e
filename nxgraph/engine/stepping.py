"""Running one planned step, and handing each request its results."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nxgraph.engine import host_sampling
from nxgraph.engine.cache.manager import Row
from nxgraph.engine.controls import Choice
from nxgraph.engine.request import Request
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.programs.sampler import NOT_FINITE
from nxgraph.runner import Hidden, Piece, Runner


class Work(NamedTuple):
    """A request's part in a step: `own` tokens of its own, then guesses at the next ones."""

    request: Request
    row: Row
    own: int
    drafts: list[int]


class NotFinite(Error):
    @staticmethod
    def of(runner: Runner) -> "NotFinite":
        dtype = runner.programs.definition.manifest.dtype
        advice = (
            "check its weights" if dtype == np.float32 else f'it may overflow {dtype}: try dtype="float32"'
        )
        return NotFinite(f"the model's output is not finite for this prompt: {advice}")


def run_step(runner: Runner, plan: Sequence[Work], *, chunk: bool) -> dict[Request, Exception]:
    """Returns the requests that failed, each with its error."""
    pieces = [
        Piece(row, request.tokens[row.computed : row.computed + own] + drafts, request.horizon)
        for request, row, own, drafts in plan
    ]
    tokens = sum(len(piece.ids) for piece in pieces)
    length = max(piece.row.computed + len(piece.ids) for piece in pieces)
    buckets = runner.programs.buckets
    bucket = (buckets.chunk if chunk and tokens > 1 else buckets.step)(tokens, length)
    hidden = runner.step(bucket, pieces, _wanted_taps(runner, [work.request for work in plan], in_head=False))

    failures: dict[Request, Exception] = {}
    choices, at = list[Choice](), 0
    for request, row, own, drafts in plan:
        unread, end = range(at + max(0, request.read_from - row.computed), at + own), row.computed + own
        _collect_taps(runner, request, hidden.taps, unread)
        if request.reads == "hidden":
            states = runner.backend.get(hidden.buffer)[unread.start : unread.stop]
            if np.isfinite(states).all():
                request.collect(states)
            else:
                failures[request] = NotFinite.of(runner)
        elif request.reads:
            choices += [Choice(request, pick, end) for pick in unread]
        elif end == len(request.tokens):
            choices += [
                Choice(request, at + own - 1 + n, end + n, drafts[:n]) for n in range(len(drafts) + 1)
            ]
        at += own + len(drafts)
    for start in range(0, len(choices), buckets.heads[-1]):
        _choose(runner, hidden, choices[start : start + buckets.heads[-1]], failures)
    return failures


def _wanted_taps(runner: Runner, requests: Sequence[Request], *, in_head: bool) -> tuple[str, ...]:
    names = {name for request in requests for name in request.taps or ()}
    return tuple(name for name in sorted(names) if runner.programs.definition.taps[name].in_head == in_head)


def _collect_taps(runner: Runner, request: Request, arrays: dict[str, Array], rows: range) -> None:
    for name, parts in (request.taps or {}).items():
        if name in arrays and rows:
            parts.append(runner.programs.definition.taps[name].part(arrays[name], rows, len(request.tokens)))


def _choose(
    runner: Runner, hidden: Hidden, choices: Sequence[Choice], failures: dict[Request, Exception]
) -> None:
    requests = [choice.request for choice in choices]
    tokens, logits, taps = runner.choose(
        hidden,
        choices,
        logits=any(request.wants_logits for request in requests),
        taps=_wanted_taps(runner, requests, in_head=True),
    )
    for n, ((request, _, position, drafts), token) in enumerate(zip(choices, tokens, strict=True)):
        guessed_right = not drafts or request.tokens[position - 1 :] == drafts[-1:]
        if request in failures or request.finish_reason or not guessed_right:
            continue
        own = logits[n] if logits is not None and request.wants_logits else None
        try:
            _collect_taps(runner, request, taps, range(n, n + 1))
            if token == NOT_FINITE and request.taps is None:
                failures[request] = NotFinite.of(runner)
            elif request.reads and own is not None:
                request.collect(own[None])
            elif request.settings.processors and own is not None:
                request.accept(host_sampling.choose(request, own), own)
            else:
                request.accept(token, own)
        except Exception as error:
            failures[request] = error
