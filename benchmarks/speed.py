"""Tokens a second beside llama.cpp, OpenVINO, CTranslate2 and transformers, on the same threads."""

import itertools
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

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
_SENTENCE = "Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday, Monday, Tuesday,"
_PAUSE = 0.05  # seconds, in which the last contestant's threads stop spinning


class Contest:
    """One model's contestants. Each starts when a row first needs it."""

    def __init__(self, model: str, plan: Plan) -> None:
        self._model, self._plan = model, plan
        self._remotes: dict[str, Remote] = {}
        self._expected: list[list[int]] = []

    def close(self, keep: Sequence[str] = ()) -> None:
        for label in [label for label in self._remotes if label not in keep]:
            self._remotes.pop(label).close()

    def _start(self, label: str) -> None:
        """Start a contestant, which must continue a sentence as the first one did."""
        remote = self._remotes[label] = Remote(ENTRIES[label], self._model)
        job = Job([text.tokenizer(self._model).encode(_SENTENCE)], 3)
        tokens = remote.run(job, **ENTRIES[label].settings[0]).tokens
        self._expected = self._expected or tokens
        if tokens != self._expected:
            raise SystemExit(f"{label} writes {tokens}, and nxgraph {self._expected}")
        if is_ours(label) and drafts(
            label
        ):  # The draft's copy of the weights is finished during this answer.
            remote.run(Job(text.questions(self._model)[-1:], 128))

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

    def race(self, row: Row, labels: Sequence[str]) -> results.Figures:
        for label in labels:
            if label not in self._remotes:
                self._start(label)
        turns = [(label, each) for label in labels for each in ENTRIES[label].settings[: self._plan.settings]]
        jobs = self._jobs(row)
        first = next(jobs)
        for label, settings in turns:
            # Only nxgraph compiles for each size, and only these three keep a prompt for the next job.
            whole = is_ours(label) or (first.steps and ENTRIES[label].module in ("llama", "openvino"))
            short = first._replace(prompts=[prompt[:16] for prompt in first.prompts])
            self._remotes[label].run(first if whole else short, **settings)

        speeds: dict[int, list[float]] = defaultdict(list)
        spent: dict[int, float] = defaultdict(float)
        rounds = dropped = 0
        while rounds < self._plan.rounds:
            job, taken = next(jobs), {}
            for n, (label, settings) in enumerate(turns):
                if spent[n] >= self._plan.seconds and not drafts(label):
                    continue
                time.sleep(_PAUSE)
                start = time.perf_counter()
                seconds, tokens = self._remotes[label].run(job, **settings)
                spent[n] += time.perf_counter() - start
                if drafts(label) and not text.is_natural(self._model, tokens[0]):
                    dropped += 1
                    break
                taken[n] = len(job.prompts) * (job.steps or len(job.prompts[0])) / seconds
            else:
                rounds += 1
                for n, speed in taken.items():
                    speeds[n].append(speed)
        medians = sorted((statistics.median(speeds[n]), label) for n, (label, _) in enumerate(turns))
        return {
            "speeds": {label: median for median, label in medians},  # A label's best settings come last.
            "samples": {
                f"{label} {settings or ''}".strip(): speeds[n] for n, (label, settings) in enumerate(turns)
            },
            "dropped": dropped,
        }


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
        "seconds": "a contestant with no draft sits out once it has spent this on a row",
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
