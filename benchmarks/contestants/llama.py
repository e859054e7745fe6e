"""llama.cpp, through the C API that llama-cpp-python exposes."""

import ctypes
import json
import sys
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from benchmarks.common import THREADS, cached, checkpoint
from benchmarks.contestants import gguf_file, rate
from nxgraph.cli.workloads import Workload

api: Any = llama_cpp
_BATCH, _ERROR = 2048, 4  # the most tokens in a call; GGML_LOG_LEVEL_ERROR


def _print_errors(level: int, text: bytes, _: object) -> None:
    if level == _ERROR:
        sys.stderr.buffer.write(text)


_log = api.llama_log_callback(_print_errors)
api.llama_log_set(_log, None)
api.llama_backend_init()


def converted(model: str, kind: str) -> Path:
    source = checkpoint(model)

    def write(path: Path) -> None:
        gguf_file.write(json.loads((source / "config.json").read_text()), source / "model.safetensors", path)

    def quantize(path: Path) -> None:
        options = api.llama_model_quantize_default_params()
        options.ftype = getattr(api, f"LLAMA_FTYPE_MOSTLY_{kind}")
        if api.llama_model_quantize(bytes(converted(model, "F16")), bytes(path), ctypes.byref(options)):
            raise RuntimeError(f"llama.cpp could not quantise {model}")

    return cached(f"{model}-{source.name[:12]}-{kind}.gguf", write if kind == "F16" else quantize)


class Contestant:
    def __init__(self, model: str, kind: str, flash_attention: bool) -> None:
        path = converted(model, kind)
        self._model = api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())
        if not self._model:
            raise RuntimeError(f"llama.cpp could not load {path}")
        self._vocabulary = api.llama_vocab_n_tokens(api.llama_model_get_vocab(self._model))
        self._flash_attention, self._batch = flash_attention, api.llama_batch_init(_BATCH, 0, 1)
        self._context, self._shape = None, (0, 0)

    def _reset(self, rows: int, length: int) -> None:
        """An empty context of just the size that is needed, as llama-bench makes."""
        if self._shape != (rows, length):
            if self._context:
                api.llama_free(self._context)
            options = api.llama_context_default_params()
            options.n_ctx, options.n_seq_max, options.n_batch = rows * (length + -length % 256), rows, _BATCH
            options.n_threads = options.n_threads_batch = THREADS
            options.flash_attn_type = int(self._flash_attention)
            self._context, self._shape = api.llama_init_from_model(self._model, options), (rows, length)
        api.llama_memory_clear(api.llama_get_memory(self._context), False)

    def _step(self, rows: Sequence[Sequence[int]], position: int) -> list[int]:
        """Add each row's tokens, and choose its next one."""
        batch, width = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * width
        for row, tokens in enumerate(rows):
            for offset, token in enumerate(tokens):
                n = row * width + offset
                batch.token[n], batch.pos[n], batch.logits[n] = token, position + offset, offset == width - 1
                batch.n_seq_id[n], batch.seq_id[n][0] = 1, row
        if status := api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        logits = np.ctypeslib.as_array(api.llama_get_logits(self._context), (len(rows), self._vocabulary))
        return list(logits.argmax(1).tolist())

    def _generate(self, prompts: list[list[int]], count: int) -> Iterator[list[int]]:
        yield (tokens := self._step(prompts, 0))
        for n in range(count - 1):
            yield (tokens := self._step([[token] for token in tokens], len(prompts[0]) + n))

    def run(self, workload: Workload) -> dict[str, float]:
        self._reset(workload.rows, workload.prompt + workload.steps)
        prompts, start = workload.prompts(self._vocabulary), time.perf_counter()
        return rate(
            workload, start, [time.perf_counter() for _ in self._generate(prompts, 1 + workload.steps)]
        )

    def greedy(self, prompt: list[int], count: int) -> list[int]:
        self._reset(1, len(prompt) + count)
        return [tokens[0] for tokens in self._generate([prompt], count)]
