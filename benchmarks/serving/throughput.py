"""32 concurrent streams through `nxgraph serve`, beside `model.generate` and llama.cpp's server."""

import contextlib
import functools
import os
import statistics
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import numpy as np

import nxgraph as nx
from benchmarks import common, results, text
from benchmarks.serving import servers, streams
from benchmarks.serving.streams import Sample
from benchmarks.tables import speed, table
from nxgraph.api.model import Model

Run: TypeAlias = Callable[[list[list[int]], int], Sample]


class Row(NamedTuple):
    prompt_tokens: int
    new_tokens: int


ROWS = {"short": Row(32, 128), "long": Row(256, 64)}
SERVER, LIBRARY, PEER = "nxgraph serve", "model.generate", "llama-server"
STREAMS = 32
_PAUSE = 0.2  # seconds, in which the last contestant's threads stop spinning
_SAME_START = 4  # characters
_NEW_START = 8  # tokens, which are fewer than a page holds


def generate(model: Model, prompts: list[list[int]], new_tokens: int) -> Sample:
    start = time.perf_counter()
    completions = model.generate(prompts, max_new_tokens=new_tokens, temperature=0, ignore_eos=True)
    seconds = time.perf_counter() - start
    if any((each.cached_tokens, len(each.tokens)) != (0, new_tokens) for each in completions):
        raise SystemExit(f"{LIBRARY} reused a prefix or ended early")
    return Sample(seconds, [x.timing.first_token for x in completions], [x.text for x in completions])


@contextlib.contextmanager
def contestants(name: str, binary: Path | None, count: int, dtype: str) -> Iterator[dict[str, Run]]:
    """Start them all. Each is idle until it is its turn."""
    folder, length = common.checkpoint(name), max(map(sum, ROWS.values())) + 1
    with contextlib.ExitStack() as stack:
        started = {SERVER: servers.nxgraph(folder, "--max-batch", count, "--dtype", dtype)}
        if binary:
            from benchmarks.serving import vocabulary  # It needs llama-cpp-python.

            for kind in "F16", "BF16":
                started[f"{PEER} {kind}"] = servers.llama(
                    binary, vocabulary.converted(name, kind), count, length
                )
        runs = {label: functools.partial(streams.run, stack.enter_context(x)) for label, x in started.items()}
        model = stack.enter_context(nx.load(folder, max_batch=count, dtype=dtype))
        yield {LIBRARY: functools.partial(generate, model), **runs}


def require_agreement(samples: Mapping[str, Sample]) -> None:
    """The server must write the library's texts. A peer rounds differently, so half must start alike."""
    expected = samples[LIBRARY].texts
    if samples[SERVER].texts != expected:
        raise SystemExit(f"{SERVER} and {LIBRARY} wrote different texts")
    for label, sample in samples.items():
        alike = sum(a[:_SAME_START] == b[:_SAME_START] for a, b in zip(sample.texts, expected, strict=True))
        if 2 * alike < len(expected):
            raise SystemExit(f"only {alike} of {label}'s texts start as nxgraph's do")


def _round(runs: Mapping[str, Run], prompts: list[list[int]], new_tokens: int) -> dict[str, Sample]:
    samples = {}
    for label, run in runs.items():
        time.sleep(_PAUSE)
        samples[label] = run(prompts, new_tokens)
    require_agreement(samples)
    return samples


def measure(
    runs: Mapping[str, Run], prompts: Callable[[], list[list[int]]], new_tokens: int, rounds: int
) -> results.Figures:
    """A first round warms up, and only the faster peer goes on. `prompts` gives new ones for each round."""
    trial = _round(runs, prompts(), new_tokens)
    peers = sorted((label for label in runs if label.startswith(PEER)), key=lambda x: trial[x].seconds)
    runs = {label: runs[label] for label in (SERVER, LIBRARY, *peers[:1])}
    samples = [_round(runs, prompts(), new_tokens) for _ in range(rounds)]

    def summary(label: str) -> dict[str, Any]:
        own = [each[label] for each in samples]
        speeds = [len(each.texts) * new_tokens / each.seconds for each in own]
        median, last = np.percentile([each.first_tokens for each in own], [50, 99])
        return {
            "speed": statistics.median(speeds),
            "samples": speeds,
            "ratio": statistics.median(each[label].seconds / each[SERVER].seconds for each in samples),
            "first_token": {"median": median, "p99": last},
        }

    return {"contestants": {label: summary(label) for label in runs}}


def render(folder: Path) -> str:
    rows = [
        [
            model,
            "{streams} x ({prompt_tokens} + {new_tokens})".format(**figures),
            label if label.startswith(PEER) else f"{label}, {figures['dtype']}",
            speed(each["speed"]),
            "" if label == SERVER else f"{each['ratio']:.2f}x",
            *(f"{each['first_token'][name]:.2f} s" for name in ("median", "p99")),
        ]
        for model, stored in results.load(folder, "serving").items()
        for figures in stored.values()
        for label, each in figures["contestants"].items()
    ]
    speeds = ["new tokens per second", "our server against it"]
    return table(
        ["model", "streams x (prompt + new)", "through", *speeds, "first token, median", "99th percentile"],
        rows,
    )


def new_passages(count: int, length: int, seen: set[tuple[int, ...]]) -> list[list[int]]:
    """Passages of the book that start as none in `seen` does, so that no cache holds a page of them."""
    passages = []
    for _ in text.book(common.SMOL):
        (passage,) = text.passages(common.SMOL, 1, length)
        if (start := tuple(passage[:_NEW_START])) not in seen:
            seen.add(start)
            passages.append(passage)
        if len(passages) == count:
            return passages
    raise SystemExit("the book has too few passages: ask for fewer streams or rounds")


def _version(binary: Path) -> str:
    command = [binary.absolute(), "--version"]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True).splitlines()[0]


def main() -> None:
    parser = common.parser(__doc__, [], ROWS, rounds=4)
    parser.add_argument("--llama-server", type=Path, help="llama.cpp's server, built for this CPU")
    parser.add_argument("--streams", type=common.positive, default=STREAMS, help="requests at once")
    parser.add_argument("--dtype", default="float32", help="nxgraph's compute type")
    options = parser.parse_args()
    binary, count = options.llama_server, options.streams
    if binary and not os.access(binary, os.X_OK):
        parser.error(f"{binary} is not a program")
    about = {"streams": count, "dtype": options.dtype, PEER: binary and _version(binary)}
    seen = set[tuple[int, ...]]()
    with contestants(common.SMOL, binary, count, options.dtype) as runs:
        for name in options.rows:
            row = ROWS[name]
            prompts = functools.partial(new_passages, count, row.prompt_tokens, seen)
            figures = measure(runs, prompts, row.new_tokens, options.rounds) | row._asdict() | about
            results.store(
                options.results,
                "serving",
                common.SMOL,
                f"{name} {options.dtype}",
                figures,
                "fastapi",
                "uvicorn",
            )
    print(render(options.results))


if __name__ == "__main__":
    main()
