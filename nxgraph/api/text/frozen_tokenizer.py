"""The model's private copy of its tokenizer."""

import copy
import itertools
import re
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

from nxgraph.errors import Error

REPLACEMENT = "\ufffd"  # Part of a character, or an invalid byte, decodes as this.
_BYTE_TOKEN = re.compile("<0x[0-9A-Fa-f]{2}>")


def require_tokenizer(tokenizer: Any, consequence: str) -> None:
    if tokenizer is None:
        raise Error(f"this model has no tokenizer, so {consequence}")


def with_added_tokens(backend: Any, added_tokens: Iterable[Any]) -> Any:
    """A `tokenizers.Tokenizer` like `backend`, with these added tokens and no truncation or padding.

    It shares the vocabulary, because a copy of that would be slow and large.
    """
    from tokenizers import Tokenizer, models

    stages = Tokenizer(models.BPE())
    for name in ("normalizer", "pre_tokenizer", "post_processor", "decoder"):
        setattr(stages, name, getattr(backend, name))
    made = copy.deepcopy(stages)  # Some stages can be copied only as part of a tokenizer.
    made.model = backend.model
    made.add_tokens(list(added_tokens))
    return made


class FrozenTokenizer:
    """A transformers tokenizer as it was when this was made, without truncation or padding.

    A tokenizer keeps each call's options as state, so one that users call cannot also encode prompts.
    Only the chat template is still read from `original`, because assigning it is how users choose one.
    """

    def __init__(self, original: Any) -> None:
        self.original, self._copy = original, copy.copy(original)
        self.bos_token: str | None = getattr(original, "bos_token", None)
        self._variables = getattr(original, "special_tokens_map", {})
        self._special_ids = set(getattr(original, "all_special_ids", ()))
        self.control_tokens = set(getattr(original, "all_special_tokens", ()))
        self.backend: Any = None  # It stays None for a tokenizer that is written in Python.
        if (shared := getattr(original, "backend_tokenizer", None)) is not None:
            added = dict(sorted(shared.get_added_tokens_decoder().items()))
            self.backend = self._copy._tokenizer = with_added_tokens(shared, added.values())
            self._special_ids = {n for n, token in added.items() if token.special}
            self.control_tokens = {added[n].content for n in self._special_ids}
        self._special_tokens = sorted(filter(str.strip, self.control_tokens), key=len, reverse=True)
        self.control_tokens.update(getattr(original, "chat_control_tokens", None) or ())

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        return list(self._copy.encode(text, add_special_tokens=add_special_tokens, verbose=False))

    def chat_template(self, *, has_tools: bool) -> str:
        return str(self.original.get_chat_template(tools=[] if has_tools else None))

    def apply_chat_template(self, messages: Sequence[Any], **options: Any) -> str:
        template = self.chat_template(has_tools="tools" in options)
        options = self._variables | options | {"chat_template": template, "tokenize": False}
        return str(self._copy.apply_chat_template(messages, **options))

    def has_text(self, token: int) -> bool:
        """Whether decoding keeps a token. It skips special tokens and the ids that pad a vocabulary."""
        if token in self._special_ids:
            return False
        return self.backend is None or self.backend.id_to_token(token) is not None

    def decode(self, tokens: Sequence[int]) -> str:
        """The text of tokens, special ones included. An invalid byte never spoils the characters near it."""
        text = str(self._copy.decode(tokens, clean_up_tokenization_spaces=False))
        if REPLACEMENT in text and self._has_byte_fallback:
            pieces = filter(None, map(self.backend.id_to_token, tokens))
            return str(self.backend.decoder.decode(_replace_invalid_bytes(pieces)))
        return text

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """Matches the tokens that decoding skips."""
        return re.compile("|".join(map(re.escape, self._special_tokens)) or "(?!)")

    @cached_property
    def _has_byte_fallback(self) -> bool:
        decoder = getattr(self.backend, "decoder", None)
        return decoder is not None and decoder.decode(["<0x41>"]) == "A"


def _replace_invalid_bytes(pieces: Iterable[str]) -> list[str]:
    """The byte fallback decoder replaces a whole run of byte tokens if any is invalid, so it gets none."""
    result: list[str] = []
    for are_bytes, run in itertools.groupby(pieces, lambda piece: bool(_BYTE_TOKEN.fullmatch(piece))):
        if not are_bytes:
            result += run
            continue
        for character in bytes(int(piece[3:5], 16) for piece in run).decode(errors="surrogateescape"):
            is_invalid = "\udc80" <= character <= "\udcff"
            result += [REPLACEMENT] if is_invalid else [f"<0x{byte:02X}>" for byte in character.encode()]
    return result
