"""The models, the command line and the cache that the benchmarks share."""

import argparse
import functools
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import platformdirs
from huggingface_hub import snapshot_download

ROOT = Path(__file__).parent.parent
RESULTS = ROOT / "benchmarks" / "results"
THREADS = len(os.sched_getaffinity(0))  # `taskset` narrows it, for nxgraph and its peers alike

SMOL, GPT2, PYTHIA, SMOL_360M = "SmolLM2-135M", "gpt2", "pythia-1.4b", "SmolLM2-360M"
HUB_IDS = {
    SMOL: "HuggingFaceTB/SmolLM2-135M-Instruct",
    SMOL_360M: "HuggingFaceTB/SmolLM2-360M-Instruct",
    GPT2: "openai-community/gpt2",
    PYTHIA: "EleutherAI/pythia-1.4b",
}


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parser(
    description: str | None, models: list[str], rows: Iterable[str] = (), rounds: int = 0
) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--results", type=Path, default=RESULTS, help="the folder of JSON results")
    if models:
        parser.add_argument("--models", nargs="+", choices=list(HUB_IDS), default=models, help="what to run")
    if rows := list(rows):
        parser.add_argument("--rows", nargs="+", choices=rows, default=rows, help="what to measure")
    if rounds:
        parser.add_argument("--rounds", type=positive, default=rounds, help="samples for each median")
    return parser


@functools.cache
def checkpoint(model: str) -> Path:
    """The folder of a model in `HUB_IDS`, downloaded if need be. Any other model is itself a folder."""
    if model not in HUB_IDS:
        return Path(model)
    patterns = ["*config.json", "*token*.json", "vocab.json", "merges.txt", "model.safetensors"]
    folder = snapshot_download(HUB_IDS[model], allow_patterns=patterns, ignore_patterns="*/*")
    return Path(folder)


def cached(name: str, make: Callable[[Path], object]) -> Path:
    """A file or folder in the user's cache, which `make` writes the first time."""
    path = platformdirs.user_cache_path("nxgraph-benchmarks") / name
    if not path.exists():
        staging = path.with_name(f"{path.name}.partial")
        shutil.rmtree(staging, ignore_errors=True)
        staging.mkdir(parents=True)
        make(staging / path.name)
        (staging / path.name).rename(path)
        shutil.rmtree(staging)
    return path


def start_python(*arguments: object, env: Mapping[str, str] | None = None) -> subprocess.Popen[str]:
    """A new interpreter that talks through pipes, and has the benchmark's threads."""
    threads = dict.fromkeys(["NXGRAPH_THREADS", "OMP_NUM_THREADS"], str(THREADS))
    quiet = {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TRANSFORMERS_VERBOSITY": "error"}
    return subprocess.Popen(
        [sys.executable, *map(str, arguments)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        cwd=ROOT,
        env={**os.environ, **threads, **quiet, **(env or {})},
    )


def read_line(process: subprocess.Popen[str]) -> str:
    assert process.stdout
    line: str = process.stdout.readline()
    if not line:
        raise RuntimeError(f"{process.args!r} ended with status {process.wait()}")
    return line


def timed(call: Callable[..., object], *args: Any, **kwargs: Any) -> float:
    start = time.perf_counter()
    call(*args, **kwargs)
    return time.perf_counter() - start


def wait_until_idle() -> None:
    """Wait for this process's background work, such as a draft's 4-bit copy, to end."""
    while True:
        before = time.process_time()
        time.sleep(0.02)
        if time.process_time() - before < 0.002:
            return
