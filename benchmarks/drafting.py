"""The speed of the default draft="auto" over that of draft=None, by batch size, context and temperature."""

import itertools
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import nxgraph as nx
from benchmarks import common, results, text
from benchmarks.tables import speed, table
from nxgraph.api.model import Model


class Case(NamedTuple):
    rows: int = 1
    context: int = 0  # tokens of the book before each question
    temperature: float = 0


CASES = {
    **{f"rows-{n}": Case(rows=n) for n in (1, 2, 4, 8, 16, 32)},
    **{f"context-{n}": Case(context=n) for n in (500, 1900)},
    **{f"temperature-{t}": Case(temperature=t) for t in (0.5, 1, 1.5, 2)},
    "rows-4-temperature-1": Case(rows=4, temperature=1),
}
_ANSWER = 48


def measure(name: str, auto: Model, plain: Model, case: Case, rounds: int) -> results.Figures:
    def generate(model: Model, chosen: list[int], count: int = _ANSWER) -> list[list[int]]:
        settings: dict[str, Any] = {"max_new_tokens": count, "temperature": case.temperature, "seed": chosen}
        return [each.tokens for each in model.generate([questions[n] for n in chosen], **settings)]

    questions = text.questions(name, case.context)
    candidates = list(range(len(questions)))[: case.rows + 2 * rounds + 2]
    for model, chosen in itertools.product((auto, plain), ([0], candidates)):  # This caches the prompts.
        generate(model, chosen, 1)
    answers = generate(plain, candidates)
    if not (usable := [n for n in candidates if text.is_natural(name, answers[n])]):
        raise SystemExit(f"all of {name}'s answers loop or end early in {case}")

    order = itertools.cycle(usable)
    speeds: dict[str, list[float]] = {"auto": [], "none": []}
    for count in [8] + [_ANSWER] * rounds:  # The first round compiles.
        chosen = list(itertools.islice(order, case.rows))
        for label, model in ("auto", auto), ("none", plain):
            start = time.perf_counter()
            tokens = generate(model, chosen, count)
            speeds[label].append(case.rows * count / (time.perf_counter() - start))
            if tokens != [answers[n][:count] for n in chosen]:
                raise SystemExit(f"the answers of draft={label} changed in {case}")
    samples = {label: each[1:] for label, each in speeds.items()}
    ratios = [ours / base for ours, base in zip(samples["auto"], samples["none"], strict=True)]
    medians = {label: statistics.median(each) for label, each in samples.items()}
    return medians | {"ratio": statistics.median(ratios), "samples": samples}


def render(folder: Path) -> str:
    rows = [
        [model, str(case.rows), f"{case.context:,}", f"{case.temperature:g}"]
        + [speed(figures["auto"]), speed(figures["none"]), f"{figures['ratio']:.2f}x"]
        for model, stored in results.load(folder, "drafting").items()
        for name, case in CASES.items()
        if (figures := stored.get(name))
    ]
    return table(["model", "rows", "context", "temperature", '`draft="auto"`', "`draft=None`", "ratio"], rows)


def main() -> None:
    options = common.parser(__doc__, [common.SMOL], CASES, rounds=3).parse_args()
    for name in options.models:
        folder = common.checkpoint(name)
        with nx.load(folder) as auto, nx.load(folder, draft=None) as plain:
            auto.generation_config, plain.generation_config = (
                {},
                {},
            )  # With no EOS, every row runs to the end.
            auto.generate(text.questions(name)[-1], max_new_tokens=128)  # This completes the draft's copy.
            common.wait_until_idle()
            for row in options.rows:
                if len(text.questions(name, CASES[row].context)[0]) + 2 * _ANSWER <= plain.max_length:
                    figures = measure(name, auto, plain, CASES[row], options.rounds)
                    results.store(options.results, "drafting", name, row, figures)
    print(render(options.results))


if __name__ == "__main__":
    main()
