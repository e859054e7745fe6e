"""A loaded model: what `nx.load` returns."""

# A string is also a sequence of strings, so the overloads overlap. Those for one prompt come first and win.
# mypy: disable-error-code="overload-overlap"

from __future__ import annotations

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, Literal, Unpack, cast, overload

from nxgraph.api import lens, readouts, scoring
from nxgraph.api.completion import Completion
from nxgraph.api.completions import Completions
from nxgraph.api.continuations import for_prompts
from nxgraph.api.generation import Generation
from nxgraph.api.jit import Lowered
from nxgraph.api.preparing import Preparer
from nxgraph.api.requests import RequestMaker, tap_bytes
from nxgraph.api.running import require_success, run_all
from nxgraph.api.settings import PromptSettings, Settings, per_prompt
from nxgraph.api.text.frozen_tokenizer import require_tokenizer
from nxgraph.api.text.prompts import ArrayLike, Prompt, Prompts, split_batch
from nxgraph.checkpoint import save
from nxgraph.engine.cache.manager import CacheUsage
from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.programs import memory
from nxgraph.util import keywords
from nxgraph.util.validation import boolean


class Model:
    """A loaded model. Several threads may call it at once, and their requests then share batches.

    A prompt is a string, a list of token ids, a list of chat messages, a tokenizer's output, or embeddings
    as a float array `[tokens, hidden]`. Where a method takes `prompts`, a list of prompts gives a list of
    results in the same order. If a chat's last message is the assistant's, `generate`, `submit`, `stream`
    and `score` with `continuations` continue it, and the other methods read it as written.
    """

    def __init__(self, name: str, engine: Engine, tokenizer: Any, generation_config: dict[str, Any]) -> None:
        self.name, self.engine, self.generation_config = name, engine, generation_config
        self.programs = programs = engine.programs
        self.config, self.vocab_size = programs.model.config, programs.model.vocab_size
        self.max_length, self.max_batch = engine.max_length, programs.limits.max_batch
        self.backend, self.tp = programs.platform.target.name, programs.model.tp
        self.dtype = programs.model.manifest.dtype.name
        self.kv_dtype = programs.pools.kv_dtype.name
        self.adapters = tuple(programs.model.manifest.adapter_names)
        self.tap_names = tuple(programs.model.tap_names)
        self.tokenizer = tokenizer

    @property
    def tokenizer(self) -> Any:
        """transformers' tokenizer, or None. The model works with a copy, so using this one changes no prompt.

        Setting its `chat_template` takes effect at once. After any other change, assign it here again.
        """
        frozen = self._requests.encoder.tokenizer
        return frozen and frozen.original

    @tokenizer.setter
    def tokenizer(self, tokenizer: Any) -> None:
        self._requests = RequestMaker(self.engine, tokenizer)
        self._preparer = Preparer(self._requests)

    def __repr__(self) -> str:
        where = f"on {self.backend}, tp={self.tp}"
        return f"<Model {self.name!r} {where}, {self.dtype}, up to {self.max_length} tokens>"

    def _repr_html_(self) -> str:
        from nxgraph.display.model import html

        return html(self)

    # An array's type does not say whether it holds one prompt or a batch, so its result is `Any`.

    @overload
    def generate(
        self, prompts: Prompt, *, return_errors: Literal[False] = False, **settings: Unpack[Settings]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompts: Prompt, *, return_errors: bool, **settings: Unpack[Settings]
    ) -> Completion | Error: ...
    @overload
    def generate(
        self, prompts: Prompts, *, return_errors: Literal[False] = False, **settings: Unpack[Settings]
    ) -> list[Completion]: ...
    @overload
    def generate(
        self, prompts: Prompts, *, return_errors: bool, **settings: Unpack[Settings]
    ) -> list[Completion | Error]: ...
    @overload
    def generate(
        self, prompts: ArrayLike, *, return_errors: bool = False, **settings: Unpack[Settings]
    ) -> Any: ...
    @keywords.documented(Settings)
    def generate(
        self,
        prompts: Prompt | Prompts | ArrayLike,
        *,
        return_errors: bool = False,
        **settings: Unpack[Settings],
    ) -> Any:
        """Return a `Completion` for a prompt, or a list of them for a list of prompts.

        With `return_errors`, a prompt that fails has its `nx.Error` in its place, and nothing is raised.

        A setting that is left out or None follows the checkpoint's generation config. Each may be a list
        with one value per prompt. docs/generation.md has the details.
        """
        boolean("return_errors", return_errors)
        batch, is_batch = split_batch(prompts)
        prepared = self._prepare(batch, settings, streaming=False, return_errors=return_errors)
        requests = [item.request if isinstance(item, Generation) else item for item in prepared]
        outcomes = run_all(
            self.engine, requests, lambda n: cast(Generation, prepared[n]).result(), Completions
        )
        if not return_errors:
            require_success(outcomes)
        return outcomes if is_batch else outcomes[0]

    @keywords.documented(Settings)
    def submit(self, prompt: Prompt | ArrayLike, **settings: Unpack[Settings]) -> Generation:
        """Start generating for one prompt, and return at once. The settings are those of `generate`."""
        generation = self._prepare_one(prompt, settings)
        generation.start()
        return generation

    @keywords.documented(Settings)
    def stream(self, prompt: Prompt | ArrayLike, **settings: Unpack[Settings]) -> Generator[str, None, None]:
        """Yield the completion's text in pieces, as it is generated. The settings are those of `generate`."""
        require_tokenizer(self.tokenizer, "it has no text to stream")
        return self._prepare_one(prompt, settings).stream()

    @overload
    def logits(self, prompts: Prompt, **settings: Unpack[PromptSettings]) -> Array: ...
    @overload
    def logits(self, prompts: Prompts, **settings: Unpack[PromptSettings]) -> list[Array]: ...
    @overload
    def logits(self, prompts: ArrayLike, **settings: Unpack[PromptSettings]) -> Any: ...
    @keywords.documented(PromptSettings)
    def logits(self, prompts: Prompt | Prompts | ArrayLike, **settings: Unpack[PromptSettings]) -> Any:
        """The logits at each token of a prompt, as float32 `[tokens, vocabulary]`."""
        return self._read(prompts, "logits", settings)

    @overload
    def hidden_states(self, prompts: Prompt, **settings: Unpack[PromptSettings]) -> Array: ...
    @overload
    def hidden_states(self, prompts: Prompts, **settings: Unpack[PromptSettings]) -> list[Array]: ...
    @overload
    def hidden_states(self, prompts: ArrayLike, **settings: Unpack[PromptSettings]) -> Any: ...
    @keywords.documented(PromptSettings)
    def hidden_states(self, prompts: Prompt | Prompts | ArrayLike, **settings: Unpack[PromptSettings]) -> Any:
        """The hidden states after the last norm, as float32 `[tokens, hidden]`."""
        return self._read(prompts, "hidden", settings)

    @overload
    def score(
        self, prompts: Prompt, *, continuations: None = None, **settings: Unpack[PromptSettings]
    ) -> Array: ...
    @overload
    def score(
        self, prompts: Prompts, *, continuations: None = None, **settings: Unpack[PromptSettings]
    ) -> list[Array]: ...
    @overload
    def score(
        self, prompts: Prompt, *, continuations: Sequence[Any], **settings: Unpack[PromptSettings]
    ) -> list[Array]: ...
    @overload
    def score(
        self, prompts: Prompts, *, continuations: Sequence[Any], **settings: Unpack[PromptSettings]
    ) -> list[list[Array]]: ...
    @overload
    def score(
        self,
        prompts: ArrayLike,
        *,
        continuations: Sequence[Any] | None = None,
        **settings: Unpack[PromptSettings],
    ) -> Any: ...
    @keywords.documented(PromptSettings)
    def score(
        self,
        prompts: Prompt | Prompts | ArrayLike,
        *,
        continuations: Sequence[Any] | None = None,
        **settings: Unpack[PromptSettings],
    ) -> Any:
        """The log-probability of each token after the first, as float32 `[tokens - 1]`.

        With `continuations`, a list of strings or of lists of ids, the result has one array for each, with
        the log-probabilities of its tokens after the prompt. The prompt is computed only once.
        """
        batch, is_batch = split_batch(prompts)
        requests = self._make(batch, settings, continue_final_message=continuations is not None)
        results: list[Any]
        if continuations is None:
            results = scoring.score(self.engine, requests)
        else:
            endings = for_prompts(continuations, len(batch), is_batch=is_batch)
            questions = [
                self._requests.question(*each) for each in zip(batch, requests, endings, strict=True)
            ]
            results = scoring.score_continuations(self.engine, questions, lambda scores: scores.logprobs)
        return results if is_batch else results[0]

    @keywords.documented(PromptSettings)
    def taps(
        self,
        prompt: Prompt | ArrayLike,
        names: str | Sequence[str] | None = None,
        **settings: Unpack[PromptSettings],
    ) -> dict[str, Array]:
        """The tensors that the model names with `nx.tap`, and "logits", for each token of the prompt.

        `names` chooses among `tap_names`. For a batch or an answer, pass `taps=` to `generate`.
        """
        return readouts.read_taps(self.engine, self._make([prompt], settings)[0], names)

    @keywords.documented(PromptSettings)
    def attention(
        self,
        prompt: Prompt | ArrayLike,
        layers: Sequence[int] | None = None,
        **settings: Unpack[PromptSettings],
    ) -> list[Array]:
        """The weights of each attention layer, or of these `layers`, as float32 `[heads, tokens, tokens]`."""
        return readouts.read_attention(self.engine, self._make([prompt], settings)[0], layers)

    def weight(self, name: str) -> Array:
        """A copy of one of the checkpoint's tensors. Floats of 16 bits or more become float32."""
        return lens.weight(self.engine, name)

    def head(self, states: ArrayLike, *, norm: bool = False, adapter: str | None = None) -> Array:
        """The logits of hidden states `[..., hidden]`. With `norm`, the model's last norm comes first.

        `model.head(taps[name], norm=True)` is the logit lens at a layer's output.
        """
        return lens.head(self.engine, states, self._requests.adapter(adapter), norm=boolean("norm", norm))

    def encode(
        self,
        prompt: Prompt | ArrayLike,
        *,
        continue_final_message: bool = False,
        tools: Sequence[Any] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
    ) -> list[int]:
        """The token ids that the model sees for a prompt.

        A chat that ends with the assistant is encoded as written, as for `logits` and `score`. With
        `continue_final_message`, that message is left open, as for `generate`.
        """
        given = {"tools": tools, "chat_template_kwargs": chat_template_kwargs}
        return self._requests.encode(prompt, given, continue_final_message=continue_final_message)

    def cache_usage(self) -> CacheUsage:
        """How many pages of the KV cache are in use, with one entry per window size."""
        return self.engine.cache_usage()

    def lower(self, bucket: str | None = None) -> Lowered:
        """The program of a bucket such as "step_1x4096". The default is the smallest decode step."""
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

    def _prepare(
        self, batch: Sequence[Any], settings: Mapping[str, Any], **how: bool
    ) -> list[Generation | Error]:
        prepared = self._preparer.prepare(batch, settings, self.generation_config, **how)
        if sizes := [size for x in prepared if isinstance(x, Generation) for size in tap_bytes(x.request)]:
            memory.require_results(sizes * 2)  # A completion joins its parts into a copy.
        return prepared

    def _prepare_one(self, prompt: Any, settings: Mapping[str, Any]) -> Generation:
        batch, is_batch = split_batch(prompt)
        is_wrapped = isinstance(prompt, Mapping) or getattr(prompt, "ndim", 0) == 3  # as transformers does
        if len(batch) != 1 or (is_batch and not is_wrapped):
            raise Error(
                "submit and stream take one prompt: call submit for each, or pass the list to generate"
            )
        return require_success(self._prepare(batch, settings, streaming=True))[0]

    def _make(
        self, batch: Sequence[Any], settings: Mapping[str, Any], *, continue_final_message: bool = False
    ) -> list[Request]:
        each = per_prompt(PromptSettings, settings, len(batch))
        return require_success(
            self._requests.each(batch, each, continue_final_message=continue_final_message)
        )

    def _read(self, prompts: Any, what: readouts.Readout, settings: Mapping[str, Any]) -> Array | list[Array]:
        batch, is_batch = split_batch(prompts)
        results = readouts.read(self.engine, self._make(batch, settings), what)
        return results if is_batch else results[0]
