"""nxgraph, through `model.generate`."""

import time
from typing import Any

import nxgraph as nx
from benchmarks.common import checkpoint, timed, wait_until_idle
from benchmarks.contestants import Job, Sample


class Contestant:
    def __init__(self, model: str, **options: Any) -> None:
        self._model = nx.load(checkpoint(model), **options)
        self._model.generation_config = {}  # With no EOS, every row runs to the end.

    def run(self, job: Job) -> Sample:
        """The steps' time is that of the whole call, less that of a call that ends at the first token."""
        settings: dict[str, Any] = {"temperature": job.temperature, "seed": job.seed}
        generate = self._model.generate
        # The first call caches the prompts, and the second may compile the step for their last page.
        calls = range(3 if job.steps else 0)
        first = min((timed(generate, job.prompts, max_new_tokens=1, **settings) for _ in calls), default=0)
        start = time.perf_counter()
        completions = generate(job.prompts, max_new_tokens=1 + job.steps, **settings)
        seconds = time.perf_counter() - start - first
        wait_until_idle()
        return Sample(seconds, [completion.tokens for completion in completions])
