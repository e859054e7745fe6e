"""The one path from a prompt to token ids."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, ClassVar, Protocol, TypeAlias

import numpy as np

from nxgraph.api.text import chat_template
from nxgraph.api.text.escaping import ESCAPE, Escaper
from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer, require_tokenizer
from nxgraph.errors import Error

_MAX_CHARACTERS_PER_TOKEN = 256


class ArrayLike(Protocol):
    """A numpy array or a torch tensor."""

    def tolist(self) -> Any: ...


class _Dataclass(Protocol):
    __dataclass_fields__: ClassVar[dict[str, Any]]


class _PydanticModel(Protocol):
    def model_dump(self) -> Any: ...


Message: TypeAlias = Mapping[str, Any] | _Dataclass | _PydanticModel
Prompt: TypeAlias = str | Sequence[int] | Sequence[Message]
Prompts: TypeAlias = Sequence[Prompt | ArrayLike]


def to_python(value: Any) -> Any:
    """An array or tensor as a list or number. Any other value is returned as it is."""
    return value.tolist() if hasattr(value, "tolist") else value


def _are_plain_ints(values: Sequence[Any]) -> bool:
    """A quick test for the usual form of a long prompt, which spares a loop in Python."""
    return set(map(type, values)) == {int}


def split_batch(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a batch. Every item counts, since any may be a bad prompt."""
    prompts = to_python(prompts)
    if not isinstance(prompts, list | tuple) or not prompts or _are_plain_ints(prompts):
        return [prompts], False
    items = list(map(to_python, prompts))
    if any(isinstance(item, list | tuple) for item in items):
        is_batch = True
    elif any(isinstance(item, str) for item in items):
        is_batch = not (isinstance(items[0], Mapping) and "role" in items[0])
    else:
        is_batch = not any(
            isinstance(item, numbers.Number) or chat_template.is_message(item) for item in items
        )
    return (items, True) if is_batch else ([prompts], False)


class PromptEncoder:
    """Turns strings, chats and lists of ids into at most `limit` valid token ids, on any thread."""

    def __init__(self, tokenizer: Any, vocab_size: int, limit: int) -> None:
        self.tokenizer = None if tokenizer is None else FrozenTokenizer(tokenizer)
        self._vocab_size, self._limit = vocab_size, limit

    def encode(
        self,
        prompt: Any,
        *,
        continue_final_message: bool = False,
        tools: Any = None,
        chat_template_kwargs: Any = None,
    ) -> list[int]:
        """The keywords apply to a chat."""
        variables = dict(chat_template_kwargs or {}) | ({"tools": tools} if tools else {})
        prompt = to_python(prompt)
        if not isinstance(prompt, str | list | tuple):
            raise Error(
                f"a prompt is a string, a list of token ids or a list of chat messages, not {prompt!r:.80}"
            )
        if not prompt:
            raise Error("the prompt is empty")
        if isinstance(prompt, str):
            return self._checked_ids(self._encode_string(prompt))
        if not chat_template.is_message(prompt[0]) and not chat_template.is_message(prompt[-1]):
            return self._checked_ids(prompt)
        variables["continue_final_message"] = continue_final_message

        def render(escape: Callable[[str], str]) -> str:
            return chat_template.render(self._required_tokenizer(), prompt, escape, **variables)

        escaper, risky = self._escaper, list[str]()

        def escape(text: str) -> str:
            if (escaped := escaper.escape(text)) != escaper.defuse(text):
                risky.append(text)
            return escaped

        text = render(escape)
        self._check_text(text.replace(ESCAPE, ""))
        # A template that deletes words from a message could join what is left into a special token.
        if risky and escaper.count(text) > escaper.count(render(escaper.defuse)):
            raise Error("the model's chat template would edit the text of a message into a special token")
        return self._checked_ids(escaper.encode(text))

    @cached_property
    def _escaper(self) -> Escaper:
        return Escaper(self._required_tokenizer())

    def _required_tokenizer(self) -> FrozenTokenizer:
        require_tokenizer(self.tokenizer, "prompts must be token ids")
        assert self.tokenizer
        return self.tokenizer

    def _encode_string(self, text: str) -> list[int]:
        tokenizer = self._required_tokenizer()
        self._check_text(text)
        has_bos = bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        return tokenizer.encode(text, add_special_tokens=not has_bos)

    def _check_text(self, text: str) -> None:
        if len(text) > self._limit * _MAX_CHARACTERS_PER_TOKEN:
            raise Error(
                f"the prompt has {len(text)} characters, far more than the limit of {self._limit} tokens"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Error(f"the prompt is not valid text: {error}") from None

    def _checked_ids(self, ids: Any) -> list[int]:
        if not ids:
            raise Error("the prompt has no tokens")
        if len(ids) > self._limit:
            raise Error(f"the prompt has {len(ids)} tokens, more than the limit of {self._limit}")
        last = self._vocab_size - 1
        if _are_plain_ints(ids) and min(ids) >= 0 and max(ids) <= last:
            return list(ids)
        for token in ids:
            if not isinstance(token, int | np.integer) or isinstance(token, bool) or not 0 <= token <= last:
                raise Error(f"{token!r:.80} is not a token id: the vocabulary has ids from 0 to {last}")
        return [int(token) for token in ids]
