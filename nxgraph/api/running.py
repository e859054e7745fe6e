"""Runs a list of requests to their end and gathers the results."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request
from nxgraph.errors import BatchError, Error
from nxgraph.util.progress import progress_bar

R = TypeVar("R")


def run_all(engine: Engine, requests: Sequence[Request], wait: Callable[[int], R]) -> list[R | Error]:
    """Each request's result, which `wait(index)` gives, or its error."""
    outcomes: list[R | Error] = []
    with (
        engine.running(requests),
        progress_bar("Generating", len(requests), "prompt", delay=2, show=len(requests) > 1) as bar,
    ):
        for index in range(len(requests)):
            try:
                outcomes.append(wait(index))
            except Error as error:
                outcomes.append(error)
            bar.update()
    return outcomes


def require_success(outcomes: Sequence[R | Error]) -> list[R]:
    """The results. If there is an error among several outcomes, a `BatchError` holds them all."""
    results = []
    for index, outcome in enumerate(outcomes):
        if isinstance(outcome, Error):
            raise BatchError(f"prompt {index}: {outcome}", outcomes) if len(outcomes) > 1 else outcome
        results.append(outcome)
    return results
