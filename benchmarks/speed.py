"""Tokens a second beside transformers, CTranslate2 and llama.cpp, taking turns on the same threads."""

import os
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import NamedTuple

from benchmarks import common, limits, results, speed_tables
from benchmarks.common import GPT2, PYTHIA, SMOL
from benchmarks.contestants import (
    CTRANSLATE2,
    ENTRIES,
    F16,
    INT8,
    NXGRAPH,
    Q8,
    TP2,
    TRANSFORMERS,
    Entry,
    Remote,
)
from nxgraph.cli.workloads import WORKLOADS, Workload


class Row(NamedTuple):
    """The first label is the one that is judged, and whose limit is computed."""

    workload: Workload
    labels: tuple[str, ...]


ROWS = {name: Row(each, (NXGRAPH, F16, CTRANSLATE2, TRANSFORMERS)) for name, each in WORKLOADS.items()} | {
    "int8": Row(WORKLOADS["decode"], (INT8, Q8)),
    "tp": Row(WORKLOADS["decode"], (TP2, NXGRAPH)),
}
_SENTENCE = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, Monday, Tuesday,"
_PAUSE = 0.05  # seconds, in which the last contestant's threads stop spinning


class Contest:
    def __init__(self, model: str, rounds: int, seconds: float, stack: ExitStack) -> None:
        self._model, self._rounds, self._seconds, self._stack = model, rounds, seconds, stack
        ours = self._start(ENTRIES[0])
        self._remotes = [ours]
        self.max_length, cost = ours.call("describe")
        self.cost = limits.Cost(*cost)
        self._prompt = ours.call("encode", _SENTENCE)
        self._expected = ours.call("greedy", self._prompt, 4)
        self._samples: dict[tuple[str, Entry], list[dict[str, float]]] = defaultdict(list)
        self._spent: dict[tuple[str, Entry], float] = defaultdict(float)

    def _start(self, entry: Entry) -> Remote:
        return self._stack.enter_context(closing(Remote(entry, self._model)))

    def seat(self, labels: set[str]) -> None:
        """Keep just these and nxgraph in memory. Each must show that it runs the same model."""
        ours, *others = self._remotes
        for remote in others:
            remote.close()
        self._remotes = [ours]
        for entry in (entry for entry in ENTRIES[1:] if entry.label in labels):
            remote = self._start(entry)
            try:
                tokens = remote.call("greedy", self._prompt, 4)
            except (RuntimeError, BrokenPipeError):
                if entry.module == "ours":
                    raise
                print(f"{entry.label} cannot load {self._model}, and is left out", file=sys.stderr)
                continue
            if tokens != self._expected:
                raise SystemExit(f"{entry} writes {tokens}, and nxgraph {self._expected}")
            self._remotes.append(remote)

    def race(self, name: str) -> None:
        workload, labels = ROWS[name]
        remotes = [
            r for r in self._remotes if r.entry.label in labels and self._spent[name, r.entry] < self._seconds
        ]
        for remote in remotes:
            remote.call("run", *(workload._replace(prompt=16, steps=2) if workload.steps else workload))
        for turn in range(self._rounds):
            for remote in remotes[::-1] if turn % 2 else remotes:
                if self._spent[key := (name, remote.entry)] < self._seconds:
                    time.sleep(_PAUSE)
                    start = time.perf_counter()
                    self._samples[key].append(remote.call("run", *workload))
                    self._spent[key] += time.perf_counter() - start

    def figures(self, name: str) -> results.Figures:
        samples = {entry: each for (row, entry), each in self._samples.items() if row == name}
        speeds = {entry: [sample["speed"] for sample in each] for entry, each in samples.items()}
        medians = sorted((statistics.median(each), entry.label) for entry, each in speeds.items())
        judged = next(each for entry, each in samples.items() if entry.label == ROWS[name].labels[0])
        return {
            "speeds": {label: median for median, label in medians},  # a label's best comes last
            "host": statistics.median(sample["host"] for sample in judged),
            "samples": [
                {"label": e.label, "options": e.options, "speeds": each} for e, each in speeds.items()
            ],
        }


def _heats(cost: limits.Cost) -> list[set[str]]:
    """Who is in memory together. Two float32 peers, two 16-bit models and their caches may not fit."""
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    fits = 20 * (cost.layer_weights + 2 * cost.head_weights) < memory
    peers = [{F16, CTRANSLATE2, TRANSFORMERS}] if fits else [{F16, CTRANSLATE2}, {TRANSFORMERS}]
    return [*peers, {INT8, Q8, TP2}]


def measure(model: str, names: Sequence[str], rounds: int, seconds: float, folder: Path) -> None:
    machines: dict[str, limits.Machine] = {}
    with ExitStack() as stack:
        contest = Contest(model, rounds, seconds, stack)
        names = [name for name in names if ROWS[name].workload.fits(contest.max_length)]
        for heat in _heats(contest.cost):
            racing = [name for name in names if heat.intersection(ROWS[name].labels)]
            contest.seat(heat & {label for name in racing for label in ROWS[name].labels})
            for name in racing:
                if name not in machines:  # for each row, as a shared machine's bandwidth drifts
                    machines[name] = limits.measure_machine()
                machine = machines[name]
                contest.race(name)
                cost = contest.cost.in_int8() if name == "int8" else contest.cost
                figures = contest.figures(name) | machine._asdict()
                figures["limit"] = limits.limit(machine, cost, ROWS[name].workload)
                peers = {entry.package for entry in ENTRIES if entry.label in figures["speeds"]}
                results.store(folder, "speed", model, name, figures, *sorted(peers))
                print(model, name, {label: round(x, 1) for label, x in figures["speeds"].items()}, flush=True)


def main() -> None:
    parser = common.parser(__doc__, [SMOL, GPT2, PYTHIA], ROWS, rounds=15)
    parser.add_argument(
        "--seconds",
        type=common.positive,
        default=10,
        help="a contestant that has spent this on a row sits out",
    )
    options = parser.parse_args()
    for model in options.models:
        measure(model, options.rows, options.rounds, options.seconds, options.results)
    print(speed_tables.render(options.results), speed_tables.render_goals(options.results), sep="\n\n")


if __name__ == "__main__":
    main()
