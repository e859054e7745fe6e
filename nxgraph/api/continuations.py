"""From the `continuations` of `score` to token ids."""

import numbers
from collections.abc import Callable
from typing import Any

from nxgraph.api.text.frozen_tokenizer import require_tokenizer
from nxgraph.api.text.prompts import PromptEncoder, is_chat, to_python
from nxgraph.errors import Error

_ANCHOR = "\n"


def _is_list(value: Any) -> bool:
    return isinstance(to_python(value), list | tuple)


def for_prompts(continuations: Any, count: int, *, is_batch: bool) -> list[list[Any]]:
    """Each prompt's continuations. A batch may share one list, or have a list for each prompt."""
    if not _is_list(given := to_python(continuations)) or not given:
        raise Error(f"continuations is a list of strings or of lists of token ids, not {given!r:.80}")
    given = list(map(to_python, given))
    is_nested = all(_is_list(x) and x and not isinstance(to_python(x[0]), numbers.Number) for x in given)
    if not (is_batch and is_nested):
        return [given] * count
    if len(given) != count:
        raise Error(f"continuations has {len(given)} lists for {count} prompts")
    return given


def encode(encoder: PromptEncoder, prompt: Any, continuations: list[Any]) -> list[list[int]]:
    """Text is tokenised apart from the prompt. After a chat, a special token's text stays text."""
    tokenizer = encoder.tokenizer

    def tokenize(text: str) -> list[int]:
        require_tokenizer(tokenizer, "continuations must be token ids")
        assert tokenizer
        if is_chat(prompt):
            return encoder.escaper.encode(encoder.escaper.escape(text))
        return tokenizer.encode(text, add_special_tokens=False)

    results = []
    for n, each in enumerate(map(to_python, continuations)):
        try:
            if not isinstance(each, str | list | tuple):
                raise Error(f"it must be a string or a list of token ids, not {each!r:.80}")
            if isinstance(each, str):
                encoder.check_text(each)
                each = _within_text(tokenize, each)
            results.append(encoder.checked_ids(each) if each else [])
        except Error as error:
            raise Error(f"continuation {n}: {error}") from None
    return results


def _within_text(tokenize: Callable[[str], list[int]], text: str) -> list[int]:
    """The ids of text that follows other text. At the start, SentencePiece would add a space."""
    before, both = tokenize(_ANCHOR), tokenize(_ANCHOR + text)
    return both[len(before) :] if both[: len(before)] == before else tokenize(text)
