"""nxgraph and its peers. Each runs in a process of its own, which is idle until it is its turn."""

import json
from typing import Any, NamedTuple, Protocol

from benchmarks.common import read_line, start_python
from nxgraph.cli.workloads import Timing, Workload

NXGRAPH, INT8, TP2 = "nxgraph", "nxgraph int8", "nxgraph tp 2"
F16, Q8, CTRANSLATE2, TRANSFORMERS = "llama.cpp F16", "llama.cpp Q8_0", "CTranslate2", "transformers"


class Entry(NamedTuple):
    """A module of this package, and the options of its `Contestant`. A label's best entry stands for it."""

    label: str
    module: str
    options: tuple[Any, ...] = ()

    @property
    def package(self) -> str:
        packages = {"llama": "llama-cpp-python", "ctranslate": "ctranslate2", "pytorch": "transformers"}
        return packages.get(self.module, "nxgraph")


ENTRIES = [
    Entry(NXGRAPH, "ours", (1, None)),
    Entry(INT8, "ours", (1, "int8")),
    Entry(TP2, "ours", (2, None)),
    *(Entry(F16, "llama", ("F16", flash_attention)) for flash_attention in (True, False)),
    *(Entry(Q8, "llama", ("Q8_0", flash_attention)) for flash_attention in (True, False)),
    Entry(CTRANSLATE2, "ctranslate"),
    Entry(TRANSFORMERS, "pytorch"),
]


def rate(workload: Workload, start: float, steps: list[float]) -> dict[str, float]:
    """`steps` are the times at which all rows had one more token. The first ends the prefill."""
    assert len(steps) == 1 + workload.steps, f"{len(steps)} tokens for {workload}"
    if workload.steps:
        timing = Timing(workload.rows * workload.steps, steps[0], steps[-1])
    else:
        timing = Timing(workload.rows * workload.prompt, start, steps[0])
    return {"speed": timing.tokens_per_second}


class Contestant(Protocol):
    """Made from a model's name and an entry's options."""

    def run(self, workload: Workload) -> dict[str, float]:
        """Its "speed" in tokens a second, on fresh prompts."""

    def greedy(self, prompt: list[int], count: int) -> list[int]: ...


class Remote:
    """Calls the methods of a contestant in another process."""

    def __init__(self, entry: Entry, model: str) -> None:
        self.entry = entry
        self._process = start_python("-m", __name__, entry.module, json.dumps([model, *entry.options]))

    def call(self, method: str, *arguments: object) -> Any:
        print(json.dumps([method, *arguments]), file=self._process.stdin, flush=True)
        return json.loads(read_line(self._process))

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
