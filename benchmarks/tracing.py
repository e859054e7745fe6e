"""Seconds to trace large models at tp 32 and write their HLO for Neuron, from their configs alone."""

import statistics
import time
from pathlib import Path
from typing import Any

from benchmarks import common, results
from benchmarks.tables import table
from nxgraph.api import building, loading
from nxgraph.backends.neuron.lowering import platform

_LLAMA = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 8192,
    "intermediate_size": 28672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "dtype": "bfloat16",
}
_CONFIGS = {"Llama 70B": _LLAMA, "DeepSeek-V3": {"model_type": "deepseek_v3", "dtype": "bfloat16"}}
_TP = 32


def measure(config: dict[str, Any]) -> results.Figures:
    programs, samples = building.build_programs(loading.read_config(config), platform(_TP)), []
    for bucket in programs.buckets.all():
        start = time.perf_counter()
        assert programs.step(bucket).proto
        samples.append(time.perf_counter() - start)
    return {"seconds": statistics.median(samples), "samples": samples}


def render(folder: Path) -> str:
    rows = [
        [model, tp, str(len(figures["samples"])), f"{figures['seconds']:.2f} s"]
        for model, stored in results.load(folder, "tracing").items()
        for tp, figures in stored.items()
    ]
    return table(["model", "tp", "buckets", "for each"], rows)


def main() -> None:
    folder = common.parser(__doc__, []).parse_args().results
    for name, config in _CONFIGS.items():
        results.store(folder, "tracing", name, str(_TP), measure(config))
    print(render(folder))


if __name__ == "__main__":
    main()
