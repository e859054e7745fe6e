"""The log-probabilities of prompts, and of their continuations."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nxgraph.api.running import keep_results, require_success, run_all
from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request, SamplingParams
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array, float32
from nxgraph.util.progress import progress_bar

_SCORES = SamplingParams(prompt_logprobs=0)
_ROUND_TOKENS = 8192  # The contexts of one round stay in the cache together. This many fill several steps.

Question: TypeAlias = tuple[Request, Sequence[Sequence[int]]]  # a context, and the ids of its continuations


class Scores(NamedTuple):
    logprobs: Array
    is_greedy: bool  # whether every token was the likeliest


def _scores(request: Request) -> Scores:
    request.join()
    return Scores(np.array(request.prompt_logprobs, float32), request.prompt_is_greedy)


def score(engine: Engine, requests: Sequence[Request]) -> list[Array]:
    for request in requests:
        if not request.has_ids:
            raise Error("a prompt of embeddings has no tokens to score: give it continuations")
        request.params = _SCORES
    return require_success(run_all(engine, requests, lambda n: _scores(requests[n]).logprobs))


def score_continuations(
    engine: Engine, questions: Sequence[Question], result: Callable[[Scores], Any] = lambda scores: scores
) -> list[list[Any]]:
    """The `result` of each continuation's scores. Each context is computed once, and then forked.

    A continuation's last token is scored but never computed, so it may lie one past `max_length`.
    """
    for context, endings in questions:
        assert len(context.tokens) + max(map(len, endings), default=0) <= engine.max_length + 1
    results: list[list[Any]] = []
    with progress_bar("Scoring", len(questions), "prompt", delay=2, show=len(questions) > 1) as bar:
        try:
            for part in _rounds(engine, questions):
                results += [list(map(result, own)) for own in _run_round(engine, part)]
                bar.update(len(part))
        except KeyboardInterrupt as interrupt:
            if len(questions) > 1:
                keep_results(interrupt, [*results, *[None] * (len(questions) - len(results))])
            raise
    return results


def _rounds(engine: Engine, questions: Sequence[Question]) -> Iterator[Sequence[Question]]:
    """Runs of questions whose contexts leave half of the cache for the continuations."""
    programs, start, tokens = engine.programs, 0, 0
    room = min(_ROUND_TOKENS, programs.limits.kv_tokens // 2)
    most = programs.limits.max_batch if programs.model.cache_spec.is_recurrent else len(questions)
    for n, (context, _) in enumerate(questions):
        size = len(context.tokens) + programs.pools.page_size
        if n > start and (tokens + size > room or n - start == most):
            yield questions[start:n]
            start, tokens = n, 0
        tokens += size
    yield questions[start:]


def _run_round(engine: Engine, questions: Sequence[Question]) -> list[list[Scores]]:
    parents = [_parent(context) if len(endings) > 1 else None for context, endings in questions]
    children = [
        [_child(engine, context, ending, parent) for ending in endings]
        for (context, endings), parent in zip(questions, parents, strict=True)
    ]
    with engine.running(shared := [parent for parent in parents if parent]):
        for parent in shared:
            parent.join()
        with engine.running([child for own in children for child in own]):
            return [[_scores(child) for child in own] for own in children]


def _parent(context: Request) -> Request | None:
    """A request that leaves the context in the cache. Each child computes its last token, for the logits."""
    tokens = context.tokens[:-1]
    return (
        replace(context, tokens=tokens, reads="hidden", read_from=len(tokens) - 1, keep=True)
        if tokens
        else None
    )


def _child(engine: Engine, context: Request, ending: Sequence[int], parent: Request | None) -> Request:
    child = replace(
        context,
        tokens=[*context.tokens, *ending[:-1]],
        params=_SCORES,
        read_from=len(context.tokens) - 1,
        last_scored=ending[-1] if ending else None,
        parent=parent,
    )
    child.rope_length = min(len(context.tokens) + len(ending), engine.max_length)  # as for the joined text
    return child
