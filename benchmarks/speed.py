"""Tokens a second beside llama.cpp, OpenVINO, CTranslate2 and transformers, on the same threads."""

import itertools
import json
import statistics
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks import common, results, speed_tables, text
from benchmarks.contestants import Job, Remote
from benchmarks.speed_rows import ENTRIES, PLANS, ROWS, Plan, Row, drafts, is_ours

_PACKAGES = {
    "ours": "nxgraph",
    "llama": "llama-cpp-python",
    "openvino": "openvino-genai",
    "ctranslate": "ctranslate2",
    "pytorch": "transformers",
}
_SENTENCE = "January, February, March, April, May, June, July,"
PAUSE = 0.05  # seconds, in which the last contestant's threads stop spinning
TRIALS = 2  # rounds, after which only a peer's best settings go on


@dataclass
class Turn:
    """A contestant with one choice of settings, and its samples in one row."""

    label: str
    settings: dict[str, Any]
    speeds: list[float] = field(default_factory=list)
    spent: float = 0

    def median(self) -> float:
        return statistics.median(self.speeds)


def fastest(turns: list[Turn]) -> list[Turn]:
    """Each contestant's fastest turn."""
    return [max(each, key=Turn.median) for _, each in itertools.groupby(turns, lambda turn: turn.label)]


def summary(turns: list[Turn]) -> results.Figures:
    best = fastest(turns)
    return {
        "speeds": {turn.label: turn.median() for turn in best},
        "samples": {turn.label: turn.speeds for turn in best},
        "settings": {turn.label: turn.settings for turn in best if turn.settings},
    }


class Contest:
    """One model's contestants. Each starts when a row first needs it."""

    def __init__(self, model: str, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._remotes: dict[str, Remote] = {}
        self._expected: list[list[int]] = []

    def close(self, keep: Sequence[str] = ()) -> None:
        for label in [label for label in self._remotes if label not in keep]:
            self._remotes.pop(label).close()

    def _start(self, labels: Sequence[str]) -> None:
        """Start these contestants. Each must continue a sentence as the first one did."""
        self._remotes |= {label: Remote(ENTRIES[label], self._model) for label in labels}
        job = Job([text.tokenizer(self._model).encode(_SENTENCE)], 3)
        for label in labels:
            tokens = self._remotes[label].run(job, **ENTRIES[label].settings[0]).tokens
            self._expected = self._expected or tokens
            if tokens != self._expected:
                raise SystemExit(f"{label} writes {tokens}, and nxgraph {self._expected}")
        for label in filter(drafts, filter(is_ours, labels)):  # This answer completes the draft's copy.
            self._remotes[label].run(Job(text.questions(self._model)[-1:], 128))

    def _jobs(self, row: Row) -> Iterator[Job]:
        """A job to warm up on, and then one for each round."""
        if not row.workload:
            for n, prompt in enumerate(text.questions(self._model)):
                yield Job([prompt], self._plan.answer if n else 8, row.temperature, seed=n)
            raise SystemExit(
                f"too many of {self._model}'s answers loop or end early: ask for fewer or shorter"
            )
        _, rows, length, steps = row.workload
        if steps:  # The prompts stay the same, so most contestants prefill them only once.
            prompts = text.passages(self._model, rows, length)
            yield Job(prompts, 2)
            yield from itertools.repeat(Job(prompts, self._plan.steps))
        while True:
            yield Job(text.passages(self._model, rows, length), 0)

    def _warm_up(self, turn: Turn, job: Job) -> None:
        """Only nxgraph compiles for each size. It, llama.cpp and OpenVINO keep a prompt for the next job."""
        module = ENTRIES[turn.label].module
        if module != "ours" and not (job.steps and module in ("llama", "openvino")):
            job = job._replace(prompts=[prompt[:4] for prompt in job.prompts])
        self._remotes[turn.label].run(job, **turn.settings)

    def _round(self, turns: list[Turn], job: Job) -> bool:
        """Take a sample from each. Return False, and keep none, if a drafted answer is not natural."""
        speeds = []
        for turn in turns:
            time.sleep(PAUSE)
            start = time.perf_counter()
            seconds, tokens = self._remotes[turn.label].run(job, **turn.settings)
            turn.spent += time.perf_counter() - start
            if drafts(turn.label) and not text.is_natural(self._model, tokens[0]):
                return False
            speeds.append(len(job.prompts) * (job.steps or len(job.prompts[0])) / seconds)
        for turn, speed in zip(turns, speeds, strict=True):
            turn.speeds.append(speed)
        return True

    def race(self, row: Row, labels: Sequence[str]) -> results.Figures:
        self._start([label for label in labels if label not in self._remotes])
        plan, jobs = self._plan, self._jobs(row)
        turns = [Turn(label, each) for label in labels for each in row.settings(label)[: plan.settings]]
        first = next(jobs)
        for turn in turns:
            self._warm_up(turn, first)
        dropped = 0
        for n in range(plan.rounds):
            if n == TRIALS:
                turns = fastest(turns)
            playing = [turn for turn in turns if not row.workload or turn.spent < plan.seconds]
            while not self._round(playing, next(jobs)):
                dropped += 1
        return summary(turns) | {"dropped": dropped}


def measure(model: str, names: Sequence[str], engines: Sequence[str], plan: Plan, folder: Path) -> None:
    config = json.loads((common.checkpoint(model) / "config.json").read_text())
    max_length = config.get("max_position_embeddings") or config["n_positions"]
    waiting = {
        name: [
            label
            for label in row.labels
            if is_ours(label) or (label.split()[0] in engines and name in plan.only.get(label, ROWS))
        ]
        for name, row in ROWS.items()
        if name in names and (not row.workload or row.workload.fits(max_length))
    }
    with closing(Contest(model, plan)) as contest:
        for name, labels in list(waiting.items()):
            start = time.perf_counter()
            figures = contest.race(ROWS[name], labels)
            results.store(
                folder, "speed", model, name, figures, *(_PACKAGES[ENTRIES[x].module] for x in labels)
            )
            speeds = {label: round(figures["speeds"][label], 1) for label in labels}
            print(model, name, speeds, f"in {time.perf_counter() - start:.0f} s", flush=True)
            del waiting[name]
            contest.close(keep=[label for labels in waiting.values() for label in labels])


def main() -> None:
    parser = common.parser(__doc__, list(PLANS), ROWS)
    engines = list(speed_tables.PEERS)
    parser.add_argument("--peers", nargs="*", choices=engines, default=engines, help="the other engines")
    for name, meaning in {
        "rounds": "samples for each median",
        "seconds": "a contestant sits out after this long on a row with no draft",
        "answer": "tokens in an answer",
        "settings": "how many of a peer's settings to try",
    }.items():
        parser.add_argument(f"--{name}", type=common.positive, help=f"{meaning}, in place of the model's own")
    parser.add_argument(
        "--every-peer", action="store_true", help="leave no peer out of a larger model's rows"
    )
    options = parser.parse_args()
    changes = {name: value for name in Plan._fields if (value := getattr(options, name, None))}
    for model in options.models:
        plan = PLANS[model]._replace(**changes, **({"only": {}} if options.every_peer else {}))
        measure(model, options.rows, options.peers, plan, options.results)
    print(speed_tables.render(options.results), speed_tables.render_ratios(options.results), sep="\n\n")


if __name__ == "__main__":
    main()
