"""Keeps special-token text in chat messages from becoming special tokens.

transformers' `sanitize_control_tokens` does not serve here. It skips dict keys and tokens that are split
over two strings, and it tokenises the text on each side of a token separately.
"""

import re
import secrets
from functools import cached_property
from typing import Any

from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer, with_added_tokens
from nxgraph.errors import Error


def new_marker() -> str:
    """A string that no text holds. Digits pass through trim, tojson, upper and repr unchanged.

    Its first digit occurs only once, so the digits beside it cannot shift a match.
    """
    return f"9{secrets.randbits(72):024o}"


ESCAPE = new_marker()  # Like a backslash, it makes the next character plain text.


class Escaper:
    """Escapes the strings that go into a chat template, and encodes the text that comes out."""

    def __init__(self, tokenizer: FrozenTokenizer) -> None:
        self._tokenizer = tokenizer
        tokens = sorted(filter(str.strip, tokenizer.control_tokens), key=len, reverse=True)
        pattern = "|".join(map(re.escape, tokens)) or "(?!)"
        self._token = re.compile(pattern)
        self._defusing = {ord(token[0]): "_" for token in tokens if not token[0].isalnum()}
        self._longest = max(map(len, tokens), default=0)
        self._heads = {token[:n] for token in tokens for n in range(1, len(token)) if not token[:n].isalnum()}
        self._tails = {token[n:] for token in tokens for n in range(1, len(token)) if not token[n:].isalnum()}

    def escape(self, text: str) -> str:
        """Escape each special token, and any part of one at either end, which a neighbour could complete."""
        start, end = len(text) - len(text.lstrip()), len(text.rstrip())
        places = {n for n in range(max(start, end - self._longest), end) if text[n:end] in self._heads}
        if any(text[start : start + n] in self._tails for n in range(1, self._longest)):
            places.add(start)
        match = self._token.search(text)
        while match:
            places.add(match.start())
            match = self._token.search(text, match.start() + 1)
        cuts = sorted(places)
        return ESCAPE.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True))

    def defuse(self, text: str) -> str:
        """Replace the characters that start special tokens, so that no edit of the text can make one."""
        return text.translate(self._defusing)

    def count(self, escaped: str) -> int:
        """The number of special tokens that a rendered chat has."""
        starts = (match.start() for match in self._token.finditer(escaped))
        return sum(not escaped.endswith(ESCAPE, 0, start) for start in starts)

    def encode(self, escaped: str) -> list[int]:
        """The ids of a rendered chat, in which only the tokens that are not escaped are special."""
        plain = escaped.replace(ESCAPE, "")
        first, *rest = escaped.split(ESCAPE)
        text = self._with_aliases(first) + "".join(each[:1] + self._with_aliases(each[1:]) for each in rest)
        if text == self._with_aliases(plain):
            return self._tokenizer.encode(plain, add_special_tokens=False)
        backend, real_ids = self._aliased
        # Unlike `encode`, this lets other threads run meanwhile.
        (encoding,), ids = backend.encode_batch([text], add_special_tokens=False), list[int]()
        for n, token, (start, end) in zip(encoding.ids, encoding.tokens, encoding.offsets, strict=True):
            if n not in real_ids and token in self._tokenizer.control_tokens and token in text[start:end]:
                # A Unigram vocabulary holds the special tokens too, so this one is spelt out.
                ids += [piece.id for character in token for piece in backend.model.tokenize(character)]
            else:
                ids.append(real_ids.get(n, n))
        return ids

    def _with_aliases(self, text: str) -> str:
        return self._token.sub(lambda match: _alias(match[0]), text)

    @cached_property
    def _aliased(self) -> tuple[Any, dict[int, int]]:
        """A tokenizer that knows special tokens only by their aliases, and its added tokens' real ids."""
        from tokenizers import AddedToken

        if self._tokenizer.backend is None:
            raise Error("a message holds a special token's text, which this tokenizer cannot encode as text")
        tokens = {
            n: AddedToken(_alias(token.content), lstrip=token.lstrip, rstrip=token.rstrip, normalized=False)
            if self._token.fullmatch(token.content)
            else token
            for n, token in sorted(self._tokenizer.backend.get_added_tokens_decoder().items())
        }
        backend = with_added_tokens(self._tokenizer.backend, tokens.values())
        return backend, {backend.token_to_id(token.content): n for n, token in tokens.items()}


def _alias(token: str) -> str:
    return ESCAPE + token
