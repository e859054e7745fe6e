"""llama.cpp, through the C API that llama-cpp-python exposes."""

import ctypes
import functools
import json
import sys
import time
from pathlib import Path
from typing import Any

import llama_cpp
import numpy as np

from benchmarks.common import HUB_IDS, THREADS, cached, checkpoint
from benchmarks.contestants import Job, Sample, gguf_file
from nxgraph.graph.dtypes import Array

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

    stem = f"{model}-{source.name[:12]}" if model in HUB_IDS else source.name
    return cached(f"{stem}-{kind}.gguf", write if kind == "F16" else quantize)


@functools.cache
def _load(model: str, kind: str) -> Any:
    path = converted(model, kind)
    if not (loaded := api.llama_model_load_from_file(bytes(path), api.llama_model_default_params())):
        raise RuntimeError(f"llama.cpp could not load {path}")
    return loaded


class _Context:
    """A model with a KV cache of `rows` sequences, which all have `length` tokens."""

    def __init__(self, model: Any, rows: int, capacity: int, flash_attention: bool) -> None:
        options = api.llama_context_default_params()
        options.n_ctx, options.n_seq_max, options.n_batch = rows * capacity, rows, _BATCH
        options.n_threads = options.n_threads_batch = THREADS
        options.flash_attn_type = int(flash_attention)
        self._context = api.llama_init_from_model(model, options)
        self._memory, self._batch = api.llama_get_memory(self._context), api.llama_batch_init(_BATCH, 0, 1)
        self._prompts: list[list[int]] = []
        self.vocab_size, self.length = api.llama_vocab_n_tokens(api.llama_model_get_vocab(model)), 0

    def truncate(self, length: int) -> None:
        if not length:
            api.llama_memory_clear(self._memory, False)
        elif length < self.length and not api.llama_memory_seq_rm(self._memory, -1, length, -1):
            raise RuntimeError(f"llama.cpp cannot take a recurrent state back to {length} tokens")
        self.length = min(self.length, length)

    def extend(self, rows: list[list[int]], outputs: int = 1) -> Array:
        """Add each row's tokens, and return the logits of each row's last `outputs`."""
        batch, width = self._batch, len(rows[0])
        batch.n_tokens = len(rows) * width
        for row, tokens in enumerate(rows):
            for offset, token in enumerate(tokens):
                n = row * width + offset
                batch.token[n], batch.pos[n] = token, self.length + offset
                batch.n_seq_id[n], batch.seq_id[n][0], batch.logits[n] = 1, row, offset >= width - outputs
        if status := api.llama_decode(self._context, batch):
            raise RuntimeError(f"llama_decode gave {status}")
        self.length += width
        logits = api.llama_get_logits(self._context)
        return np.ctypeslib.as_array(logits, (len(rows) * outputs, self.vocab_size))

    def prefill(self, prompts: list[list[int]]) -> Array:
        """Start again from these prompts. If they are the last job's, only their last tokens are computed."""
        self.truncate(len(prompts[0]) - 1 if prompts == self._prompts else 0)
        self._prompts = prompts
        return self.extend([prompt[self.length :] for prompt in prompts])


@functools.cache
def _context(model: str, kind: str, rows: int, capacity: int, flash_attention: bool) -> _Context:
    return _Context(_load(model, kind), rows, capacity, flash_attention)


def last_logits(model: str, kind: str, tokens: list[int], count: int) -> Array:
    """The logits after the last `count` tokens: the first from a prefill, and the rest from decode steps."""
    context, start = _Context(_load(model, kind), 1, len(tokens), True), len(tokens) - count + 1
    parts = [tokens[:start], *([token] for token in tokens[start:])]
    return np.concatenate([context.extend([part]).copy() for part in parts])


def _speculate(
    target: _Context, draft: _Context, tokens: list[int], noise: Array, length: int, cutoff: float
) -> list[int]:
    """One row's tokens, given its first. A round drafts `length`, or up to one less likely than `cutoff`."""
    start = target.length
    while (known := len(tokens)) < len(noise):
        while len(tokens) < min(known + length, len(noise) - 1):
            scores = draft.extend([tokens[draft.length - start :]])[0] + noise[len(tokens)]
            tokens.append(int(scores.argmax()))
            if cutoff and cutoff * np.exp(scores - scores[tokens[-1]]).sum() > 1:
                break
        drafts = tokens[known:]
        del tokens[known:]
        for n, logits in enumerate(target.extend([tokens[-1:] + drafts], 1 + len(drafts))):
            tokens.append(int((logits + noise[len(tokens)]).argmax()))
            if tokens[-1:] != drafts[n : n + 1]:
                break
        for context in target, draft:
            context.truncate(start + len(tokens) - 1)
    return tokens


class Contestant:
    def __init__(self, model: str, kind: str, draft: str | None = None) -> None:
        self._model, self._kind, self._draft = model, kind, draft

    def run(self, job: Job, flash_attention: bool, length: int = 0, cutoff: float = 0) -> Sample:
        # The cache has just the size that is needed, as in llama-bench.
        size = len(job.prompts[0]) + job.steps
        shape = len(job.prompts), size + -size % 256, flash_attention
        target = _context(self._model, self._kind, *shape)
        # The greatest logit plus Gumbel noise is an exact sample. The draft sees the same noise.
        noise = np.zeros((1 + job.steps, 1), np.float32)
        if job.temperature:
            draws = np.random.default_rng(job.seed).gumbel(
                0, job.temperature, (len(noise), target.vocab_size)
            )
            noise = draws.astype(np.float32)
        if self._draft:
            draft = _context(self._model, self._draft, *shape)
            draft.prefill(job.prompts)

        start = time.perf_counter()
        rows = (target.prefill(job.prompts) + noise[0]).argmax(1)[:, None].tolist()
        if job.steps:
            start = time.perf_counter()
        if self._draft:
            rows = [_speculate(target, draft, rows[0], noise, length, cutoff)]
        else:
            for step in noise[1:]:
                chosen = (target.extend([row[-1:] for row in rows]) + step).argmax(1).tolist()
                for row, token in zip(rows, chosen, strict=True):
                    row.append(token)
        return Sample(time.perf_counter() - start, rows)
