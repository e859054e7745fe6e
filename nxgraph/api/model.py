"""A loaded model: what `nx.load` returns."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal, TypeVar, Unpack

import numpy as np

from nxgraph.api import settings
from nxgraph.api.generation import Generation
from nxgraph.api.jit import Lowered
from nxgraph.api.settings import Options
from nxgraph.api.text.frozen_tokenizer import require_tokenizer
from nxgraph.api.text.prompts import PromptEncoder, split_batch
from nxgraph.checkpoint import save
from nxgraph.engine.cache.manager import CacheUsage
from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request
from nxgraph.errors import BatchError, Error
from nxgraph.graph.dtypes import Array
from nxgraph.programs import memory
from nxgraph.util.progress import progress_bar
from nxgraph.util.validation import boolean

R = TypeVar("R")


class Model:
    """Safe to call from several threads, whose requests then share batches.

    A prompt is a string, a list of token ids or a list of chat messages. Where a method takes `prompts`,
    a list of prompts gives a list of results in the same order. If a chat's last message is the
    assistant's, `generate`, `submit` and `stream` continue it, and the other methods read it as written.
    """

    def __init__(self, name: str, engine: Engine, tokenizer: Any, generation_config: dict[str, Any]) -> None:
        self.name, self.engine, self.generation_config = name, engine, generation_config
        self.programs = programs = engine.programs
        self.config, self.vocab_size = programs.model.config, programs.model.vocab_size
        self.max_length, self.max_batch = engine.max_length, programs.limits.max_batch
        self.backend, self.tp = programs.platform.target.name, programs.model.tp
        self.dtype = programs.model.manifest.dtype.name
        self.tokenizer = tokenizer

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None. The model works with a copy, so using this one changes no prompt.

        Setting its `chat_template` takes effect at once. After any other change, assign it here again.
        """
        return self._encoder.tokenizer and self._encoder.tokenizer.original

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._encoder = PromptEncoder(tokenizer, self.vocab_size, self.programs.limits.max_length)

    def __repr__(self) -> str:
        where = f"on {self.backend}, tp={self.tp}"
        return f"<Model {self.name!r} {where}, {self.dtype}, up to {self.max_length} tokens>"

    def _repr_html_(self) -> str:
        from nxgraph.display.model import html

        return html(self)

    def generate(self, prompts: Any, *, return_errors: bool = False, **options: Unpack[Options]) -> Any:
        """A `Completion` for each prompt.

        With `return_errors`, a prompt that fails has its `nx.Error` in its place, and the others go on.
        """
        boolean("return_errors", return_errors)
        batch, is_batch = split_batch(prompts)
        generations = self._prepare(batch, options, live=False, return_errors=return_errors)
        sound = [generation for generation in generations if isinstance(generation, Generation)]
        outcomes = iter(self._run([g.request for g in sound], lambda n: sound[n].result(), return_errors))
        results = [
            next(outcomes) if isinstance(generation, Generation) else generation for generation in generations
        ]
        return results if is_batch else results[0]

    def submit(self, prompt: Any, **options: Unpack[Options]) -> Generation:
        """Start generating, and return at once."""
        generation = self._prepare_one(prompt, options)
        generation.start()
        return generation

    def stream(self, prompt: Any, **options: Unpack[Options]) -> Generator[str, None, None]:
        """Pieces of text that join to the completion's."""
        require_tokenizer(self.tokenizer, "it has no text to stream")
        return self._prepare_one(prompt, options).stream()

    def logits(self, prompts: Any) -> Any:
        """float32 `[tokens, vocabulary]`."""
        return self._read(prompts, "logits")

    def hidden_states(self, prompts: Any) -> Any:
        """float32 `[tokens, hidden]`, after the last norm."""
        return self._read(prompts, "hidden")

    def score(self, prompts: Any) -> Any:
        """float32 `[tokens - 1]`: the log-probability of each token after the first."""
        return self._read(prompts, "score")

    def taps(self, prompt: Any, names: str | Sequence[str] | None = None) -> dict[str, Array]:
        """The tensors that the model names with `nx.tap`, and "logits", for each token of the prompt."""
        known = self.programs.model.taps
        names = list(known) if names is None else [names] if isinstance(names, str) else names
        if unknown := [name for name in names if name not in (*known, "logits")]:
            raise Error(f"the model has no tap {unknown[0]!r}: it has {', '.join(known) or 'none'}")
        tokens, parts = self.encode(prompt), {name: list[Array]() for name in names if name != "logits"}
        sizes = [4 * math.prod(known[name].shape_for(len(tokens))) for name in parts]
        memory.require_results([*sizes, 4 * self.vocab_size * len(tokens)])
        request = Request(
            tokens, reads="logits", taps={name: (known[name], own) for name, own in parts.items()}
        )
        self._run([request], lambda _: request.join())
        tapped = {name: known[name].joined(parts.pop(name), len(tokens)) for name in list(parts)}
        return tapped | {"logits": np.concatenate(request.results)}

    def encode(self, prompt: Any, *, continue_final_message: bool = False) -> list[int]:
        """The token ids that the model sees for a prompt.

        A chat that ends with the assistant is encoded as written, as for `logits` and `score`. With
        `continue_final_message`, that message is left open, as for `generate`.
        """
        tokens = self._encoder.encode(prompt, continue_final_message=continue_final_message)
        if len(tokens) > self.max_length:
            raise Error(
                f"the prompt has {len(tokens)} tokens, and this machine's memory has room for the KV cache "
                f"of {self.max_length}"
            )
        return tokens

    def cache_usage(self) -> CacheUsage:
        """The state of the KV cache: one entry for each window size."""
        return self.engine.cache_usage()

    def lower(self, bucket: str | None = None) -> Lowered:
        """The program of a bucket, such as "step_1x4096". By default, that of the smallest decode step."""
        buckets = {each.name: each for each in self.programs.buckets.all()}
        name = self.programs.buckets.step(1, 1).name if bucket is None else str(bucket)
        if name not in buckets:
            raise Error(f"the model has no bucket {bucket!r}: it has {', '.join(buckets)}")
        return Lowered(self.programs.step(buckets[name], self.programs.pool_sizes))

    def save(self, folder: str | os.PathLike[str]) -> None:
        """Write a standard checkpoint to a new or empty folder. Weights keep their stored type."""
        model, read = self.programs.model, self.engine.read_weight
        save.save(folder, model.config, model.manifest, read, self.tokenizer, self.generation_config)

    def as_transformers(self) -> Any:
        """An object that transformers' `generate` and `pipeline` drive: see docs/transformers.md."""
        try:
            import torch  # noqa: F401
        except ImportError:
            raise Error("as_transformers needs torch: pip install 'nxgraph[torch]'") from None
        from nxgraph.integrations.transformers.causal_lm import NxgraphForCausalLM

        return NxgraphForCausalLM(self)

    def close(self) -> None:
        """End all requests and free the devices."""
        self.engine.close()

    def __enter__(self) -> Model:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _encode_all(self, batch: Sequence[Any], return_errors: bool = False, **options: Any) -> list[Any]:
        encoded: list[list[int] | Error] = []
        for n, prompt in enumerate(batch):
            try:
                encoded.append(self.encode(prompt, **options))
            except Error as error:
                if not return_errors:
                    raise Error(f"prompt {n}: {error}" if batch[1:] else str(error)) from None
                encoded.append(error)
        return encoded

    def _prepare(
        self, batch: Sequence[Any], options: Mapping[str, Any], *, live: bool, return_errors: bool = False
    ) -> list[Any]:
        encoded = self._encode_all(batch, return_errors, continue_final_message=True)
        stops = settings.stop_strings(options.get("stop"), self.generation_config, self.tokenizer)
        if stops:
            require_tokenizer(self.tokenizer, "it cannot stop at a string")
        rooms = [0 if isinstance(tokens, Error) else self.max_length - len(tokens) for tokens in encoded]
        return [
            tokens
            if isinstance(tokens, Error)
            else Generation(self.engine, Request(tokens, own), self._encoder.tokenizer, stops, live=live)
            for tokens, own in zip(
                encoded,
                settings.for_prompts(options, self.generation_config, rooms, self.max_length),
                strict=True,
            )
        ]

    def _prepare_one(self, prompt: Any, options: Mapping[str, Any]) -> Generation:
        batch, is_batch = split_batch(prompt)
        if is_batch:
            raise Error(
                "submit and stream take one prompt: call submit for each, or pass the list to generate"
            )
        generation: Generation = self._prepare(batch, options, live=True)[0]
        return generation

    def _read(self, prompts: Any, what: Literal["hidden", "logits", "score"]) -> Any:
        batch, is_batch = split_batch(prompts)
        requests = [Request(tokens, reads=what) for tokens in self._encode_all(batch)]
        width = {"logits": self.vocab_size, "hidden": self.programs.model.hidden_size, "score": 1}[what]
        memory.require_results([4 * width * len(request.tokens) for request in requests])

        def joined(n: int) -> Array:
            requests[n].join()
            parts, requests[n].results = requests[n].results, []
            return np.concatenate(parts)

        results = self._run(requests, joined)
        return results if is_batch else results[0]

    def _run(
        self, requests: Sequence[Request], result: Callable[[int], R], return_errors: bool = False
    ) -> list[R | Error]:
        results: list[R | Error] = []
        with (
            self.engine.running(requests),
            progress_bar("Generating", len(requests), "prompt", delay=2, show=len(requests) > 1) as bar,
        ):
            for n in range(len(requests)):
                try:
                    results.append(result(n))
                except Error as error:
                    results.append(error)
                bar.update()
        for n, outcome in enumerate(results):
            if isinstance(outcome, Error) and not return_errors:
                raise BatchError(f"prompt {n}: {outcome}", results) if requests[1:] else outcome
        return results
