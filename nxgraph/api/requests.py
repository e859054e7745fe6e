"""From a prompt and its settings to a request for the engine."""

from collections.abc import Mapping, Sequence
from typing import Any

from nxgraph.api.text.prompts import PromptEncoder
from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request
from nxgraph.errors import Error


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
        if len(tokens) > self.engine.max_length:
            raise Error(
                f"the prompt has {len(tokens)} tokens, and this machine's memory has room for the KV cache "
                f"of {self.engine.max_length}"
            )
        return tokens

    def one(self, prompt: Any, given: Mapping[str, Any], *, continue_final_message: bool = False) -> Request:
        """A request that has its prompt. The caller says what it generates or reads."""
        adapter = self._adapter(given.get("adapter"))
        return Request(
            self.encode(prompt, given, continue_final_message=continue_final_message), adapter=adapter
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
            self._adapter(given.get("adapter"))
        requests: list[Request | Error] = []
        for n, (prompt, given) in enumerate(zip(batch, settings, strict=True)):
            try:
                requests.append(self.one(prompt, given, continue_final_message=continue_final_message))
            except Error as error:
                if not return_errors:
                    raise Error(f"prompt {n}: {error}" if len(batch) > 1 else str(error)) from None
                requests.append(error)
        return requests

    def _adapter(self, name: Any) -> int:
        """The adapter's place among the model's from 1 on, or 0 for the base model."""
        names = self._model.manifest.adapter_names
        if name is not None and not (isinstance(name, str) and name in names):
            known = (
                f"it has {', '.join(map(repr, names))}" if names else "load some with adapters={name: source}"
            )
            raise Error(f"the model has no adapter {name!r:.80}: {known}")
        return 0 if name is None else names.index(name) + 1
