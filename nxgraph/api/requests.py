"""From a prompt and its settings to a request for the engine."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from nxgraph.api import continuations, edits
from nxgraph.api.scoring import Question
from nxgraph.api.text.prompts import PromptEncoder, is_embeddings
from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request
from nxgraph.errors import Error
from nxgraph.graph.dtypes import float32
from nxgraph.programs.edits import Edits


def tap_bytes(request: Request) -> list[int]:
    """The most memory that each of the request's taps can take."""
    length = request.prompt_length + request.params.max_new_tokens
    return [float32.itemsize * math.prod(tap.shape_for(length)) for tap, _ in request.taps.values()]


def _salt(salt: Any, own: Edits | None) -> bytes:
    if salt is not None and not isinstance(salt, str):
        raise Error(f"cache_salt is a string, not {salt!r:.80}")
    return b"" if salt is None and not own else repr((salt, own and edits.digest(own))).encode()


class RequestMaker:
    """Applies the settings that every method has, which `PromptSettings` lists."""

    def __init__(self, engine: Engine, tokenizer: Any) -> None:
        self.engine, self._model = engine, engine.programs.model
        self.encoder = PromptEncoder(tokenizer, self._model.vocab_size, engine.programs.limits.max_length)

    def encode(self, prompt: Any, given: Mapping[str, Any], *, continue_final_message: bool) -> list[int]:
        tokens = self.encoder.encode(
            prompt,
            continue_final_message=continue_final_message,
            tools=given.get("tools"),
            chat_template_kwargs=given.get("chat_template_kwargs"),
        )
        self.require_room(len(tokens))
        return tokens

    def require_room(self, length: int, what: str = "the prompt") -> None:
        if length > (limit := self.engine.programs.limits.max_length):
            raise Error(f"{what} has {length} tokens, more than the limit of {limit}")
        if length > self.engine.max_length:
            raise Error(
                f"{what} has {length} tokens, and this machine's memory has room for the KV cache "
                f"of {self.engine.max_length}"
            )

    def one(self, prompt: Any, given: Mapping[str, Any], *, continue_final_message: bool = False) -> Request:
        """A request that has its prompt. The caller says what it generates or reads."""
        model, embeddings = self._model, None
        if getattr(prompt, "ndim", 0) == 3 and len(prompt) == 1:  # torch's batch of one
            prompt = prompt[0]
        if is_embeddings(prompt):
            if names := sorted(given.keys() & {"tools", "chat_template_kwargs", "prompt_logprobs"}):
                raise Error(f"{names[0]} cannot be used with a prompt of embeddings")
            self.require_room(len(prompt))
            embeddings = edits.checked_embeddings(model, prompt)
            tokens = [0] * len(embeddings)
        else:
            tokens = self.encode(prompt, given, continue_final_message=continue_final_message)
        own = edits.of(model, given.get("steer"), given.get("patch"), len(tokens), embeddings)
        return Request(
            tokens,
            taps={name: (model.taps[name], []) for name in edits.tap_names(model, given.get("taps", ()))},
            adapter=self.adapter(given.get("adapter")),
            salt=_salt(given.get("cache_salt"), own),
            edits=own,
            has_ids=embeddings is None,
        )

    def each(
        self,
        batch: Sequence[Any],
        settings: Sequence[Mapping[str, Any]],
        *,
        continue_final_message: bool = False,
        return_errors: bool = False,
    ) -> list[Request | Error]:
        for given in settings:  # An unknown adapter is a mistake in the call, whatever the prompt.
            self.adapter(given.get("adapter"))
        requests: list[Request | Error] = []
        for n, (prompt, given) in enumerate(zip(batch, settings, strict=True)):
            try:
                requests.append(self.one(prompt, given, continue_final_message=continue_final_message))
            except Error as error:
                if not return_errors:
                    raise Error(f"prompt {n}: {error}" if len(batch) > 1 else str(error)) from None
                requests.append(error)
        return requests

    def question(self, prompt: Any, context: Request, endings: list[Any]) -> Question:
        """The request that was made from `prompt`, with the ids of its continuations."""
        ids = continuations.encode(self.encoder, prompt, endings)
        self.require_room(
            len(context.tokens) + max(map(len, ids)), "the prompt with its longest continuation"
        )
        return context, ids

    def adapter(self, name: Any) -> int:
        """The adapter's place among the model's from 1 on, or 0 for the base model."""
        names = self._model.manifest.adapter_names
        if name is not None and not (isinstance(name, str) and name in names):
            known = (
                f"it has {', '.join(map(repr, names))}" if names else "load some with adapters={name: source}"
            )
            raise Error(f"the model has no adapter {name!r:.80}: {known}")
        return 0 if name is None else names.index(name) + 1
