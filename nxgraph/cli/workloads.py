"""How fast a model with no draft generates from random prompts, measured through `model.generate`."""

from __future__ import annotations

import copy
import statistics
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from nxgraph.api.model import Model
from nxgraph.errors import Error
from nxgraph.programs.batch import Batch
from nxgraph.util.validation import whole_number


class Workload(NamedTuple):
    """`rows` prompts of `prompt` tokens, then `steps` decode steps. With no steps, the prefill is timed."""

    title: str
    rows: int
    prompt: int
    steps: int

    def fits(self, max_length: int) -> bool:
        return self.prompt + 1 + self.steps <= max_length

    def prompts(self, vocabulary: int) -> list[list[int]]:
        """Random prompts that are new every time, so that no prefix is ever reused."""
        prompts: list[list[int]] = (
            np.random.default_rng().integers(vocabulary, size=(self.rows, self.prompt)).tolist()
        )
        return prompts


WORKLOADS = {
    "decode": Workload("decode, one row", 1, 16, 32),
    "long": Workload("decode at 2,000 tokens of context", 1, 2000, 32),
    "batch": Workload("decode, 8 rows", 8, 16, 32),
    "prefill": Workload("prefill of 512", 1, 512, 0),
}


class Timing(NamedTuple):
    """`tokens` were computed between two readings of `time.perf_counter`."""

    tokens: int
    start: float
    end: float

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / (self.end - self.start)


class Result(NamedTuple):
    """The median of the rounds, or None if the workload is beyond the model's `max_length` or `max_batch`."""

    name: str
    title: str
    tokens_per_second: float | None


def time_once(model: Model, workload: Workload) -> Timing:
    """Prefill is the whole call, for one new token. Decode begins once every row has its first token."""
    # With no EOS or stop string every row runs to the end, and greedily, whatever the checkpoint asks.
    timed = copy.copy(model)
    timed.generation_config = {}
    steps: list[tuple[float, Batch]] = []
    prompts, start = workload.prompts(model.vocab_size), time.perf_counter()
    with model.engine.watching(lambda batch: steps.append((time.perf_counter(), batch))):
        timed.generate(prompts, max_new_tokens=1 + workload.steps)
    end = time.perf_counter()
    if not workload.steps:
        return Timing(workload.rows * workload.prompt, start, end)
    first = 1 + max(
        n for n, (_, batch) in enumerate(steps) if min(c.start for c in batch.chunks) < workload.prompt
    )
    # A row that is about to compute position p has p + 1 tokens.
    start, batch = steps[first]
    return Timing(sum(workload.prompt + workload.steps - chunk.start for chunk in batch.chunks), start, end)


def measure(model: Model, names: Sequence[str] = tuple(WORKLOADS), *, rounds: int = 3) -> Iterator[Result]:
    """A result for each named workload, as it ends. One untimed round comes first, and compiles."""
    rounds = whole_number("rounds", rounds, 1)
    if unknown := [name for name in names if name not in WORKLOADS]:
        raise Error(f"unknown workload {unknown[0]!r}: there are {', '.join(WORKLOADS)}")
    return (Result(name, WORKLOADS[name].title, _median(model, WORKLOADS[name], rounds)) for name in names)


def _median(model: Model, workload: Workload, rounds: int) -> float | None:
    if not workload.fits(model.max_length) or workload.rows > model.max_batch:
        return None
    time_once(model, workload)
    return statistics.median(time_once(model, workload).tokens_per_second for _ in range(rounds))
