"""Seconds from starting a new process to its first token, with the files on disk, beside transformers."""

import statistics
import tempfile
import time
from pathlib import Path

from benchmarks import common, results
from benchmarks.common import SMOL
from benchmarks.tables import table

_NXGRAPH = """
import sys, nxgraph
print(nxgraph.load(sys.argv[1]).generate(sys.argv[2], max_new_tokens=1, temperature=0).tokens[0], flush=True)
"""
_TRANSFORMERS = """
import sys
from transformers import AutoModelForCausalLM, AutoTokenizer
inputs = AutoTokenizer.from_pretrained(sys.argv[1])(sys.argv[2], return_tensors="pt")
model = AutoModelForCausalLM.from_pretrained(sys.argv[1])
print(model.generate(**inputs, max_new_tokens=1, do_sample=False)[0, -1].item(), flush=True)
"""


def _seconds(script: str, folder: Path, compile_cache: str) -> float:
    start, env = time.perf_counter(), {"NXGRAPH_CACHE_DIR": compile_cache}
    with common.start_python("-c", script, folder, "The capital of France is", env=env) as process:
        int(common.read_line(process))
        return time.perf_counter() - start


def measure(model: str, rounds: int) -> results.Figures:
    folder, runs = (
        common.checkpoint(model),
        {"cold": _NXGRAPH, "warm": _NXGRAPH, "transformers": _TRANSFORMERS},
    )
    samples: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        with tempfile.TemporaryDirectory() as compile_cache:
            for name, script in runs.items():
                samples[name].append(_seconds(script, folder, compile_cache))
    return {name: statistics.median(each) for name, each in samples.items()} | {"samples": samples}


def render(folder: Path) -> str:
    rows = [
        [model, *(f"{stored['first token'][name]:.1f} s" for name in ("cold", "warm", "transformers"))]
        for model, stored in results.load(folder, "startup").items()
    ]
    return table(["model", "nxgraph, empty compile cache", "nxgraph, second run", "transformers"], rows)


def main() -> None:
    options = common.parser(__doc__, [SMOL], rounds=2).parse_args()
    for model in options.models:
        figures = measure(model, options.rounds)
        results.store(options.results, "startup", model, "first token", figures, "transformers", "torch")
    print(render(options.results))


if __name__ == "__main__":
    main()
