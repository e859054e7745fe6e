"""Runs a list of requests to their end and gathers the results."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request
from nxgraph.errors import BatchError, Error
from nxgraph.util.progress import ipython, progress_bar

R = TypeVar("R")


def run_all(
    engine: Engine,
    requests: Sequence[Request | Error],
    wait: Callable[[int], R],
    container: Callable[[list[Any]], list[Any]] = list,
) -> list[R | Error]:
    """Each request's result, which `wait(index)` gives, or its error, in a `container`.

    An error among `requests` keeps its place. If a batch is interrupted, the `KeyboardInterrupt` has the
    outcomes so far as `results`, with None for each unfinished request.
    """
    outcomes = container([item if isinstance(item, Error) else None for item in requests])
    valid = {index: item for index, item in enumerate(requests) if isinstance(item, Request)}

    def gather(index: int) -> None:
        try:
            outcomes[index] = wait(index)
        except Error as error:
            outcomes[index] = error

    with progress_bar("Generating", len(valid), "prompt", delay=2, show=len(valid) > 1) as bar:
        for request in valid.values():
            request.done.add_done_callback(lambda _: bar.update())
        with engine.running(list(valid.values())):
            remaining = iter(valid)
            try:
                for index in remaining:
                    gather(index)
            except KeyboardInterrupt as interrupt:
                if len(requests) == 1:
                    raise
                for index in [index for index in remaining if valid[index].ended]:
                    gather(index)
                keep_results(interrupt, outcomes)
                raise interrupt.with_traceback(None) from None  # The frames of the wait would bury the note.
    return outcomes


def keep_results(interrupt: KeyboardInterrupt, outcomes: Sequence[object]) -> None:
    """Give the exception a batch's outcomes so far, and a note that says how to get them."""
    interrupt.results = outcomes  # type: ignore[attr-defined]
    where = (
        "run:\nimport sys; results = sys.last_value.results"
        if ipython()
        else "read this exception's .results"
    )
    finished = sum(outcome is not None for outcome in outcomes)
    interrupt.add_note(
        f"{finished} of {len(outcomes)} prompts had finished. "
        f"For their results, with None for the others, {where}"
    )


def require_success(outcomes: Sequence[R | Error]) -> list[R]:
    """The results. If there is an error among several outcomes, a `BatchError` holds them all."""
    results = []
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, Error):
            raise BatchError(f"prompt {index}: {outcome}", outcomes) if len(outcomes) > 1 else outcome
        results.append(outcome)
    return results
