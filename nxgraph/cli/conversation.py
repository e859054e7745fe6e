"""The messages of `nxgraph chat`, kept within the model's context."""

import sys
from collections.abc import Mapping
from typing import Any

from nxgraph.api.generation import Generation
from nxgraph.api.model import Model
from nxgraph.api.text.prompts import PromptEncoder
from nxgraph.checkpoint import generation_config
from nxgraph.cli.errors import print_line

_NEW_TOKENS = 2048  # The library's default would cut most reasoning short.


class Conversation:
    def __init__(self, model: Model, system: str | None, settings: Mapping[str, Any]) -> None:
        self._model = model
        self._system = [] if system is None else [{"role": "system", "content": system}]
        self._history: list[dict[str, str]] = []
        self._variables = settings.get("chat_template_kwargs")
        usual = generation_config.read(model.generation_config, "max_new_tokens") or _NEW_TOKENS
        self._settings = {"max_new_tokens": max(usual, settings.get("min_new_tokens", 0)), **settings}
        # The prompt leaves the answer its room, up to half of the context.
        self._budget = model.max_length - min(self._settings["max_new_tokens"], model.max_length // 2)
        self._encoder = PromptEncoder(model.tokenizer, model.vocab_size, sys.maxsize)
        self._require_room("Hi")  # A model that cannot chat is refused before anyone types.

    def ask(self, question: str) -> Generation:
        """Start an answer. A question that is refused changes nothing."""
        self._require_room(question)
        if self._history and self._length(question) > self._budget:
            before = len(self._history)
            # Forgetting more than is needed lets the next turns reuse the KV cache.
            while self._length(question) > self._budget * 3 // 4 and self._history:
                del self._history[:2]
            print_line(
                f"the context is full, so the oldest {before - len(self._history)} messages are forgotten"
            )
        return self._model.submit(self._chat(question, self._history), **self._settings)

    def add(self, question: str, answer: str) -> None:
        self._history += [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]

    def clear(self) -> None:
        self._history.clear()

    def _chat(self, question: str, history: list[dict[str, str]]) -> list[dict[str, str]]:
        return [*self._system, *history, {"role": "user", "content": question}]

    def _require_room(self, question: str) -> None:
        self._model.encode(self._chat(question, []), chat_template_kwargs=self._variables)

    def _length(self, question: str) -> int:
        chat = self._chat(question, self._history)
        return len(self._encoder.encode(chat, chat_template_kwargs=self._variables))
