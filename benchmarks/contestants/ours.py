"""nxgraph, through `model.generate`."""

import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import nxgraph as nx
from benchmarks.common import checkpoint
from benchmarks.limits import Cost
from nxgraph.backends.pjrt import Devices
from nxgraph.cli.workloads import Workload, time_once


def _note_executions(spans: list[tuple[float, float]]) -> None:
    """Note when each call into XLA's runtime begins and ends. It costs about a microsecond."""
    run = Devices.run

    def timed_run(self: Devices, executable: Any, *args: Any, **kwargs: Any) -> Any:
        def execute_sharded(buffers: Sequence[Any]) -> Any:
            start = time.perf_counter()
            results = executable.execute_sharded(buffers)
            spans.append((start, time.perf_counter()))
            return results

        return run(self, SimpleNamespace(execute_sharded=execute_sharded), *args, **kwargs)

    setattr(Devices, "run", timed_run)  # noqa: B010 (mypy forbids assigning to a method)


class Contestant:
    def __init__(self, model: str, tp: int, quantize: str | None) -> None:
        self._spans: list[tuple[float, float]] = []
        _note_executions(self._spans)
        self._model = nx.load(checkpoint(model), tp=tp, quantize=quantize)

    def run(self, workload: Workload) -> dict[str, float]:
        self._spans.clear()
        timing = time_once(self._model, workload)
        inside = sum(end - start for start, end in self._spans if start >= timing.start)
        return {"speed": timing.tokens_per_second, "host": 1 - inside / (timing.end - timing.start)}

    def greedy(self, prompt: list[int], count: int) -> list[int]:
        tokens: list[int] = self._model.generate(prompt, max_new_tokens=count, temperature=0).tokens
        return tokens

    def encode(self, text: str) -> list[int]:
        return self._model.encode(text)

    def describe(self) -> tuple[int, Cost]:
        return self._model.max_length, Cost.of(self._model)
