"""What the engine's features gain or cost. Every time is that of a whole call."""

import os
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import nxgraph as nx
from benchmarks import common, results, text
from benchmarks.common import SMOL
from benchmarks.contestants import TRANSFORMERS, Entry, Remote
from benchmarks.tables import ratio_cells, table, verdict
from nxgraph.api.model import Model
from nxgraph.cli.workloads import Workload

NEW_TOKENS, SHARED_TOKENS, MIXED_REQUESTS, SERVED_REQUESTS = 32, 1000, 64, 2000
_MOST_GROWTH = 0.01


def _load(name: str, **options: Any) -> Model:
    return nx.load(common.checkpoint(name), **options)


def _prompts(model: Model, rows: int, length: int) -> list[list[int]]:
    return Workload("", rows, length, 0).prompts(model.vocab_size)


def _seconds(call: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - start


def _compare(ours: Callable[[], float], base: Callable[[], float], rounds: int) -> results.Figures:
    """Each gives its seconds. They take turns, after a round that compiles."""
    _, *samples = [(base(), ours()) for _ in range(1 + rounds)]
    return {"ratio": statistics.median(before / after for before, after in samples), "samples": samples}


def adapter(name: str, rounds: int) -> results.Figures:
    import torch

    settings: dict[str, Any] = {"top_k": 50, "min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    with _load(name) as model:
        adapted, mask = model.as_transformers(), torch.ones(16, 8, dtype=torch.long)
        return _compare(
            lambda: _seconds(
                adapted.generate,
                torch.tensor(_prompts(model, 16, 8)),
                attention_mask=mask,
                do_sample=True,
                **settings,
            ),
            lambda: _seconds(model.generate, _prompts(model, 16, 8), **settings),
            rounds,
        )


def sampling(name: str, rounds: int) -> results.Figures:
    with _load(name) as model:
        model.generation_config["eos_token_id"] = None

        def run(**settings: Any) -> float:
            return _seconds(model.generate, _prompts(model, 1, 4), max_new_tokens=2 * NEW_TOKENS, **settings)

        return _compare(lambda: run(top_k=50, top_p=0.9), lambda: run(temperature=0), rounds)


def prefix(name: str, rounds: int) -> results.Figures:
    with _load(name) as model:
        shared: list[int] = []

        def ask() -> float:
            return _seconds(model.generate, shared + _prompts(model, 1, 16)[0], max_new_tokens=1)

        def ask_first() -> float:
            shared[:] = _prompts(model, 1, SHARED_TOKENS)[0]
            return ask()

        return _compare(ask, ask_first, rounds)


def _lookup(name: str, rounds: int, request: str) -> results.Figures:
    answers: set[str] = set()

    def ask(model: Model) -> float:
        start = time.perf_counter()
        answers.add(
            model.generate([{"role": "user", "content": request}], max_new_tokens=3 * NEW_TOKENS).text
        )
        return time.perf_counter() - start

    with _load(name, prefix_reuse=False) as plain, _load(name, prefix_reuse=False, draft="lookup") as drafted:
        figures = _compare(lambda: ask(drafted), lambda: ask(plain), rounds)
    assert len(answers) == 1, f"drafting changed the answer: {answers}"
    return figures | {"answer": answers.pop()}


def quoting(name: str, rounds: int) -> results.Figures:
    passage = next(paragraph for paragraph in text.paragraphs() if 350 < len(paragraph) < 500)
    return _lookup(name, rounds, f"Repeat this text word for word:\n\n{passage}")


def open_text(name: str, rounds: int) -> results.Figures:
    return _lookup(name, rounds, "Tell me a story about a lighthouse keeper.")


def mixed(name: str, rounds: int) -> results.Figures:
    """One round, as transformers is slow. Each of its batches runs until its longest answer is done."""
    rng = np.random.default_rng(0)
    lengths, counts = (rng.integers(8, most + 1, MIXED_REQUESTS).tolist() for most in (128, 2 * NEW_TOKENS))
    with _load(name) as model, closing(Remote(Entry(TRANSFORMERS, "pytorch"), name)) as peer:
        model.generation_config["eos_token_id"] = None
        peer.call("generate", _prompts(model, 8, 8), 2)
        for _ in range(2):  # the first compiles
            prompts = [_prompts(model, 1, length)[0] for length in lengths]
            ours = _seconds(model.generate, prompts, max_new_tokens=counts)
        batches = [slice(start, start + 8) for start in range(0, len(prompts), 8)]
        base = sum(_seconds(peer.call, "generate", prompts[batch], max(counts[batch])) for batch in batches)
    return {"ratio": base / ours, "samples": [(base, ours)]}


def memory(name: str, rounds: int) -> results.Figures:
    """Each request leaves a page for reuse. Those fill the KV cache's first size during the first half."""
    resident = []
    with _load(name) as model:
        for _ in range(20):
            model.generate(_prompts(model, SERVED_REQUESTS // 20, 16), max_new_tokens=2)
            resident.append(int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE"))
    return {"resident": resident}


class Row(NamedTuple):
    measure: Callable[[str, int], results.Figures]
    title: str
    against: str
    goal: float


ROWS = {
    "memory": Row(memory, "resident memory after 2,000 requests", "after 1,000", _MOST_GROWTH),
    "sampling": Row(sampling, "top-k 50 and top-p 0.9, one row", "greedy", 0.95),
    "prefix": Row(prefix, "first token, 1,000 tokens of the prompt seen before", "not seen before", 10),
    "quoting": Row(quoting, '`draft="lookup"`, an answer that quotes its prompt', "no draft", 1.8),
    "open": Row(open_text, '`draft="lookup"`, open text', "no draft", 0.95),
    "mixed": Row(mixed, "64 requests of mixed lengths", "transformers, padded batches of 8", 5),
    "adapter": Row(adapter, "`as_transformers().generate`, top-k 50, 16 rows", "`model.generate`", 0.95),
}


def _cells(figures: results.Figures, goal: float) -> list[str]:
    if "ratio" in figures:
        return ratio_cells(figures["ratio"], goal)
    first, half, last = (figures["resident"][n] / 1e6 for n in (0, 9, -1))
    growth = last / half - 1
    measured = f"{growth:+.1%} ({first:,.0f} MB after 100, then {half:,.0f} and {last:,.0f})"
    return [measured, f"≤ {goal:+.0%}", verdict(growth <= goal)]


def render(folder: Path) -> str:
    rows = [
        [model, row.title, row.against, *_cells(stored[name], row.goal)]
        for model, stored in results.load(folder, "engine").items()
        for name, row in ROWS.items()
        if name in stored
    ]
    return table(["model", "what", "against", "measured", "goal", ""], rows)


def main() -> None:
    options = common.parser(__doc__, [SMOL], ROWS, rounds=9).parse_args()
    for model in options.models:
        for name in options.rows:
            figures = ROWS[name].measure(model, options.rounds)
            results.store(options.results, "engine", model, name, figures, "transformers")
    print(render(options.results))


if __name__ == "__main__":
    main()
