"""The one path from a prompt to token ids."""

import itertools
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


def is_chat(prompt: Any) -> bool:
    if not isinstance(prompt, list | tuple) or not prompt:
        return False
    return chat_template.is_message(prompt[0]) or chat_template.is_message(prompt[-1])


def _float_rank(value: Any) -> int:
    """The number of axes of a float array or tensor, or 0 for any other value."""
    return getattr(value, "ndim", 0) if "float" in str(getattr(value, "dtype", "")) else 0


def is_embeddings(prompt: Any) -> bool:
    """Whether it is a float array or tensor of shape `[tokens, hidden]`."""
    return _float_rank(prompt) == 2


def _is_encoding(value: Any) -> bool:
    return isinstance(value, Mapping) and "input_ids" in value


def _unpadded(encoding: Mapping[str, Any]) -> Any:
    """The ids in a tokenizer's output, for one prompt or a batch, without those that its mask hides."""

    def kept(ids: Any, mask: Any) -> Any:
        ids, mask = to_python(ids), to_python(mask)
        if mask is None:
            return ids
        if not (isinstance(ids, list | tuple) and isinstance(mask, list | tuple) and len(ids) == len(mask)):
            raise Error("the prompt's attention_mask does not have the shape of its input_ids")
        if ids and isinstance(to_python(ids[0]), list | tuple):
            return list(map(kept, ids, mask))
        return list(itertools.compress(ids, mask))

    if media := [key for key in encoding if str(key).startswith(("pixel_values", "input_features"))]:
        raise Error(f"nxgraph runs text models, and the prompt has {media[0]}")
    return kept(encoding["input_ids"], encoding.get("attention_mask"))


def _one_prompt(prompt: Any) -> Any:
    """A prompt in plain Python. Embeddings stay an array, and a tokenizer's batch of one is its only row."""
    if not _is_encoding(prompt):
        return prompt if _float_rank(prompt) > 1 else to_python(prompt)
    ids = _unpadded(prompt)
    is_wrapped = isinstance(ids, list) and len(ids) == 1 and isinstance(ids[0], list)
    return ids[0] if is_wrapped else ids


def split_batch(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a batch. Every item counts, since any may be a bad prompt."""
    if rank := _float_rank(prompts):
        return (list(prompts), True) if rank == 3 else ([prompts], False)
    prompts = _unpadded(prompts) if _is_encoding(prompts) else to_python(prompts)
    if not isinstance(prompts, list | tuple) or not prompts or _are_plain_ints(prompts):
        return [prompts], False
    items = list(map(_one_prompt, prompts))
    if any(isinstance(item, list | tuple) or is_embeddings(item) for item in items):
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
        variables = chat_template.variables_from(tools, chat_template_kwargs)
        prompt = _one_prompt(prompt)
        if variables and not is_chat(prompt):
            setting = "tools" if "tools" in variables else "chat_template_kwargs"
            raise Error(f"{setting} go into the chat template, so the prompt must be a list of chat messages")
        if not isinstance(prompt, str | list | tuple):
            raise Error(
                f"a prompt is a string, a list of token ids or a list of chat messages, not {prompt!r:.80}"
            )
        if not prompt:
            raise Error("the prompt is empty")
        if isinstance(prompt, str):
            return self.checked_ids(self._encode_string(prompt))
        if not is_chat(prompt):
            return self.checked_ids(prompt)

        def render(escape: Callable[[str], str]) -> str:
            return chat_template.render(
                self._required_tokenizer(),
                prompt,
                escape,
                variables,
                continue_final_message=continue_final_message,
            )

        escaper, risky = self.escaper, list[str]()

        def escape(text: str) -> str:
            if (escaped := escaper.escape(text)) != escaper.defuse(text):
                risky.append(text)
            return escaped

        text = render(escape)
        self.check_text(text.replace(ESCAPE, ""))
        # A template that deletes words from a message could join what is left into a special token.
        if risky and escaper.count(text) > escaper.count(render(escaper.defuse)):
            raise Error("the model's chat template would edit the text of a message into a special token")
        return self.checked_ids(escaper.encode(text))

    @cached_property
    def escaper(self) -> Escaper:
        return Escaper(self._required_tokenizer())

    def _required_tokenizer(self) -> FrozenTokenizer:
        require_tokenizer(self.tokenizer, "prompts must be token ids")
        assert self.tokenizer
        return self.tokenizer

    def _encode_string(self, text: str) -> list[int]:
        tokenizer = self._required_tokenizer()
        self.check_text(text)
        has_bos = bool(tokenizer.bos_token and text.startswith(tokenizer.bos_token))
        return tokenizer.encode(text, add_special_tokens=not has_bos)

    def check_text(self, text: str) -> None:
        if len(text) > self._limit * _MAX_CHARACTERS_PER_TOKEN:
            raise Error(
                f"the prompt has {len(text)} characters, far more than the limit of {self._limit} tokens"
            )
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise Error(f"the prompt is not valid text: {error}") from None

    def checked_ids(self, ids: Any) -> list[int]:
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
