"""nxgraph and its peers. Each runs in a process of its own, which is idle until it is its turn."""

import json
from typing import Any, NamedTuple, Protocol

from benchmarks.common import read_line, start_python


class Job(NamedTuple):
    """Prompts of one length, and `steps` tokens after the first. With no steps, the prefill is timed."""

    prompts: list[list[int]]
    steps: int
    temperature: float = 0
    seed: int = 0


class Sample(NamedTuple):
    """The seconds of a job's prefill or of its steps, and each row's new tokens."""

    seconds: float
    tokens: list[list[int]]


def seconds(job: Job, start: float, steps: list[float]) -> float:
    """A sample's time. `steps` are the times at which all rows had one more token."""
    assert len(steps) == 1 + job.steps, f"{len(steps)} tokens in place of {1 + job.steps}"
    return steps[-1] - (steps[0] if job.steps else start)


class Contestant(Protocol):
    """What each module of this package defines. It is made from a model's name and an entry's options."""

    def run(self, job: Job) -> Sample:
        """Run the job to its end, whatever tokens it gives."""


class Entry(NamedTuple):
    """A module of this package and its `Contestant`'s options. `settings` are the alternatives for `run`."""

    module: str
    options: dict[str, Any]
    settings: tuple[dict[str, Any], ...] = ({},)


class Remote:
    """A contestant in another process. If that process fails, the call raises."""

    def __init__(self, entry: Entry, model: str) -> None:
        self._process = start_python("-m", __name__, entry.module, model, json.dumps(entry.options))

    def run(self, job: Job, **settings: Any) -> Sample:
        print(json.dumps([job, settings]), file=self._process.stdin, flush=True)
        return Sample(*json.loads(read_line(self._process)))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
