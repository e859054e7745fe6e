"""A multiple-choice task in lm-evaluation-harness: nxgraph's model beside the harness's transformers model.

Each question is a passage of the book, and its choices are the words that follow and three other endings.
"""

# mypy: disable-error-code="import-untyped"

import functools
import logging
import statistics
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Final, NamedTuple

import numpy as np

from benchmarks import common, results, text
from benchmarks.tables import speed, table


class Case(NamedTuple):
    title: str
    questions: int
    shots: int = 0


CASES = {"short": Case("no examples", 32), "few-shot": Case("five examples", 8, 5)}
_CONTEXT, _ENDING, _CHOICES = 24, 6, 4  # The first two count words.
_DTYPES: Final = ("float32", "bfloat16")
_BATCH_SIZES = (1, 4, 16, 64)
_WARM_ROUNDS = 2  # New questions give steps of new sizes, which compile.
_TOLERANCE = 0.01  # between two float32 log-likelihoods of an ending


class Run(NamedTuple):
    model_seconds: float  # in the model's `loglikelihood`, which includes tokenising
    seconds: float  # in `simple_evaluate`
    requests: list[Any]
    scores: list[float]


def task(case: Case, generator: np.random.Generator) -> dict[str, Any]:
    """A task with new questions and examples, so that no earlier round has cached them."""
    import datasets

    words = " ".join(text.paragraphs()).split()

    def question() -> dict[str, Any]:
        starts = generator.integers(_CONTEXT, len(words) - _ENDING, size=_CHOICES)
        answer = int(generator.integers(_CHOICES))
        return {
            "context": " ".join(words[starts[answer] - _CONTEXT : starts[answer]]),
            "endings": [" ".join(words[start : start + _ENDING]) for start in starts],
            "answer": answer,
        }

    splits = {
        split: datasets.Dataset.from_list([question() for _ in range(count)])
        for split, count in (("test", case.questions), ("train", 500))
    }
    return {
        "task": "endings",
        "custom_dataset": lambda **_: datasets.DatasetDict(splits),
        "test_split": "test",
        "fewshot_split": "train",
        "num_fewshot": case.shots,
        "output_type": "multiple_choice",
        "doc_to_text": "context",
        "doc_to_choice": "endings",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    }


def _evaluate(lm: Any, config: Mapping[str, Any]) -> Run:
    import lm_eval
    from lm_eval.tasks import TaskManager

    calls = []

    def timed(requests: list[Any]) -> Any:
        start = time.perf_counter()
        found = type(lm).loglikelihood(lm, requests, disable_tqdm=True)
        calls.append((time.perf_counter() - start, requests, [logprob for logprob, _ in found]))
        return found

    lm.loglikelihood = timed
    common.wait_until_idle()
    manager = TaskManager(include_defaults=False)
    seconds = common.timed(lm_eval.simple_evaluate, lm, tasks=[dict(config)], task_manager=manager)
    del lm.loglikelihood
    [(model_seconds, requests, scores)] = calls
    return Run(model_seconds, seconds, requests, scores)


@functools.cache
def _transformers(model: str, dtype: str) -> Any:
    import transformers

    return transformers.AutoModelForCausalLM.from_pretrained(common.checkpoint(model), dtype=dtype)


def _peer(model: str, dtype: str, batch_size: int) -> Any:
    from lm_eval.models.huggingface import HFLM

    return HFLM(_transformers(model, dtype), tokenizer=text.tokenizer(model), batch_size=batch_size)


def _best_peer(model: str, requests: list[Any]) -> tuple[str, int]:
    """The faster type on one question, and then its fastest batch size on all of them."""

    def seconds(dtype: str, batch_size: int, requests: list[Any]) -> float:
        return common.timed(_peer(model, dtype, batch_size).loglikelihood, requests, disable_tqdm=True)

    dtype = min(_DTYPES, key=lambda dtype: min(seconds(dtype, 4, requests[:_CHOICES]) for _ in range(2)))
    return dtype, min(_BATCH_SIZES, key=lambda size: seconds(dtype, size, requests))


def measure(model: str, case: Case, rounds: int) -> results.Figures:
    """After rounds that check the scores, tune the peer and compile, the models take turns."""
    from nxgraph.integrations.lm_eval import NxgraphLM

    generator = np.random.default_rng(0)
    ours = {dtype: NxgraphLM(common.checkpoint(model), dtype=dtype) for dtype in _DTYPES}
    config = task(case, generator)
    reference = _evaluate(_peer(model, "float32", 4), config)
    differences = {
        dtype: float(np.abs(np.subtract(_evaluate(lm, config).scores, reference.scores)).max())
        for dtype, lm in ours.items()
    }
    if not differences["float32"] < _TOLERANCE:
        raise SystemExit(f"a log-likelihood differs from transformers' by {differences['float32']}")
    peer_dtype, batch_size = _best_peer(model, reference.requests)
    lms = ours | {"peer": _peer(model, peer_dtype, batch_size)}
    for _ in range(_WARM_ROUNDS):
        requests = _evaluate(ours["float32"], task(case, generator)).requests
        ours["bfloat16"].loglikelihood(requests, disable_tqdm=True)
    configs = [task(case, generator) for _ in range(rounds)]
    runs = [{name: _evaluate(lm, config) for name, lm in lms.items()} for config in configs]
    for lm in ours.values():
        lm.model.close()

    def figures(name: str) -> results.Figures:
        return {
            "speed": statistics.median(case.questions / run[name].model_seconds for run in runs),
            "ratio": statistics.median(run["peer"].model_seconds / run[name].model_seconds for run in runs),
            "whole": statistics.median(run["peer"].seconds / run[name].seconds for run in runs),
        }

    peer = {"speed": figures("peer")["speed"], "dtype": peer_dtype, "batch_size": batch_size}
    return {dtype: figures(dtype) | {"difference": differences[dtype]} for dtype in ours} | {"peer": peer}


def render(folder: Path) -> str:
    rows = [
        [
            *(model, case.title, dtype, speed(ours["speed"])),
            f"{speed(peer['speed'])} ({peer['dtype']}, batch {peer['batch_size']})",
            *(f"{ours['ratio']:.2f}x", f"{ours['whole']:.2f}x", f"{ours['difference']:.4f}"),
        ]
        for model, stored in results.load(folder, "evaluation").items()
        for name, case in CASES.items()
        if name in stored
        for dtype in _DTYPES
        for ours, peer in [(stored[name][dtype], stored[name]["peer"])]
    ]
    header = ["model", "prompt", "`dtype`", "nxgraph", "transformers", "ratio", "with set-up", "difference"]
    return table(header, rows)


def main() -> None:
    parser = common.parser(__doc__, [common.SMOL], CASES, rounds=5)
    parser.add_argument("--questions", type=common.positive, help="in each round, in place of a row's own")
    options = parser.parse_args()
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    for model in options.models:
        for row in options.rows:
            case = CASES[row]._replace(questions=options.questions or CASES[row].questions)
            figures = measure(model, case, options.rounds)
            results.store(
                options.results, "evaluation", model, row, figures, "lm-eval", "transformers", "torch"
            )
    print(render(options.results))


if __name__ == "__main__":
    main()
