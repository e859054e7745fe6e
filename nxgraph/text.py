"""Between prompts and token ids, and from new tokens to text that is safe to show."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from nxgraph.errors import Error

_CONTEXT = 8  # tokens; how one is spelt may depend on those before it
_MOST_CHARACTERS_A_TOKEN = 256


def split_batch(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts, and whether they came as a batch."""
    if hasattr(prompts, "tolist"):
        prompts = prompts.tolist()
    if isinstance(prompts, list | tuple) and prompts:
        first = prompts[0].tolist() if hasattr(prompts[0], "tolist") else prompts[0]
        if isinstance(first, str | list | tuple):
            return list(prompts), True
    return [prompts], False


def encode(prompt: Any, tokenizer: Any, vocabulary: int, limit: int) -> list[int]:
    prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
    if not isinstance(prompt, str | list | tuple):
        raise Error(
            f"a prompt is a string, a list of token ids or a list of chat messages, not {prompt!r:.80}"
        )
    if not prompt:
        raise Error("the prompt is empty")
    is_text = isinstance(prompt, str) or isinstance(prompt[0], Mapping)
    ids = _tokenize(prompt, tokenizer, limit) if is_text else prompt
    if not ids:
        raise Error("the prompt has no tokens")
    if len(ids) > limit:
        raise Error(f"the prompt has {len(ids)} tokens, more than the limit of {limit}")
    for token in ids:
        if not isinstance(token, int | np.integer) or isinstance(token, bool) or not 0 <= token < vocabulary:
            raise Error(f"{token!r:.80} is not a token id: the vocabulary has ids from 0 to {vocabulary - 1}")
    return [int(token) for token in ids]


def _tokenize(prompt: Any, tokenizer: Any, limit: int) -> list[int]:
    if tokenizer is None:
        raise Error("this model has no tokenizer, so prompts must be token ids")
    text = prompt if isinstance(prompt, str) else _templated(prompt, tokenizer)
    if len(text) > limit * _MOST_CHARACTERS_A_TOKEN:
        raise Error(f"the prompt has {len(text)} characters, far more than the limit of {limit} tokens")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise Error(f"the prompt is not valid text: {error}") from None
    # A template writes its own special tokens, and so may the author of a string.
    has_bos = not isinstance(prompt, str) or bool(
        tokenizer.bos_token and text.startswith(tokenizer.bos_token)
    )
    return list(tokenizer.encode(text, add_special_tokens=not has_bos, verbose=False))


def _is_message(message: Any) -> bool:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        return False
    return isinstance(message.get("content"), str | list) or bool(message.get("tool_calls"))


def _templated(messages: Sequence[Any], tokenizer: Any) -> str:
    from jinja2 import TemplateError

    if not all(map(_is_message, messages)):
        raise Error('each chat message is a dict with a "role" and a "content"')
    if not tokenizer.chat_template:
        raise Error("this model has no chat template: pass the prompt as a string")
    try:
        return str(tokenizer.apply_chat_template(list(messages), add_generation_prompt=True, tokenize=False))
    except (TemplateError, TypeError) as error:
        raise Error(f"the model's chat template refuses these messages: {error}") from None


class Transcript:
    """The text of new tokens as they come. What it releases is never part of a character or of a stop string."""

    def __init__(self, tokenizer: Any, prompt: Sequence[int], stops: Sequence[str]) -> None:
        self._tokenizer, self._stops = tokenizer, stops
        self._context, self._unread = list(prompt[-_CONTEXT:]), list[int]()
        self._held = ""
        self.stopped = False

    def _decode(self, tokens: list[int]) -> str:
        return str(
            self._tokenizer.decode(tokens, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        )

    def _read(self, *, final: bool) -> str:
        before, after = self._decode(self._context), self._decode(self._context + self._unread)
        if after.endswith("\ufffd") and not final:
            return ""
        if not after.startswith(before):  # the context begins or ends inside a character
            before = before.rstrip("\ufffd")
            before, after = (before, after) if after.startswith(before) else ("", self._decode(self._unread))
        if len(after) > len(before):
            self._context = self._unread
        self._unread = []
        return after[len(before) :]

    def feed(self, tokens: Sequence[int], *, final: bool = False) -> str:
        """The text that these tokens release. With `final`, nothing is held back."""
        if self._tokenizer is None or self.stopped:
            return ""
        self._unread = [*self._unread, *tokens]
        text = self._held + self._read(final=final)
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        starts = range(max(0, len(text) - max(map(len, self._stops), default=0)), 0 if final else len(text))
        safe = next(
            (at for at in starts if any(stop.startswith(text[at:]) for stop in self._stops)), len(text)
        )
        self._held = text[safe:]
        return text[:safe]
