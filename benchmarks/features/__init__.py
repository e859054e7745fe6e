"""How long each feature takes, as a multiple of a baseline's time in the same run."""

import gc
import statistics
from pathlib import Path

from benchmarks import results
from benchmarks.common import timed, wait_until_idle
from benchmarks.features import controls, dsl, interfaces, library
from benchmarks.features.case import Case, Setup
from benchmarks.tables import table

CASES = dsl.CASES | library.CASES | controls.CASES | interfaces.CASES


def measure(model: str, case: Case, rounds: int, seconds: float) -> results.Figures:
    """The two calls take turns, after a round that compiles, until `rounds` or `seconds` run out."""
    samples: list[list[float]] = []
    with Setup(model) as setup:
        calls = case.prepare(setup)
        while len(samples) <= rounds and sum(map(sum, samples[1:])) < seconds:
            samples.append([])
            for call in calls:
                if case.collect:
                    gc.collect()
                wait_until_idle()  # Another library's threads may still be spinning.
                samples[-1].append(timed(call))
    return {"ratio": statistics.median(ours / base for ours, base in samples[1:]), "samples": samples[1:]}


def render(folder: Path) -> str:
    rows = [
        [model, case.title, case.against, f"{stored[name]['ratio']:.2f}x"]
        for model, stored in results.load(folder, "features").items()
        for name, case in CASES.items()
        if name in stored
    ]
    return table(["model", "what", "against", "time"], rows)
