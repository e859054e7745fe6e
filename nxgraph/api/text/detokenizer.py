"""From new tokens to text that is safe to show."""

import itertools
from collections.abc import Iterable, Sequence

from nxgraph.api.text.frozen_tokenizer import REPLACEMENT, FrozenTokenizer

_MAX_HELD = 3  # An unfinished character decodes as at most this many replacement characters.
_WINDOW = 16  # This many tokens cover the held characters and the one before them, at four bytes each.


class Detokenizer:
    """The text that new tokens add to the decoding of their prompt.

    It never releases part of a character or of a stop string. It decodes only a window of recent tokens,
    so each token costs the same.
    """

    def __init__(
        self, tokenizer: FrozenTokenizer | None, prompt: Sequence[int], stops: Sequence[str] = ()
    ) -> None:
        self._tokenizer, self._stops = tokenizer, list(stops)
        recent = filter(tokenizer.has_text, reversed(prompt)) if tokenizer else ()
        self._window = list(itertools.islice(recent, _WINDOW))[::-1]
        self._read: int | None = None  # The number of characters of the window's text that have been read.
        self._prompt_tail = 0  # The number of unread replacement characters that belong to the prompt.
        self._held = ""  # Text that may be the start of a stop string.
        self._marks: dict[str, str] = {}  # A surrogate for each special token that a stop string names.
        self.stopped = self.is_mid_character = False
        self._length = 0
        # If this is set to a list, each special token's offset in the text and its id are added to it.
        self.specials: list[tuple[int, int]] | None = None

    def feed(self, tokens: Sequence[int], *, final: bool = False) -> str:
        """The text that these tokens release, however grouped. With `final`, nothing is held back."""
        if self._tokenizer is None or self.stopped:
            return ""
        if not self._stops:
            return self._text(self._tokenizer, tokens, final)
        if len(tokens) > 1:
            return "".join(self.feed([token]) for token in tokens) + self.feed([], final=final)
        text = self._held + self._text(self._tokenizer, tokens, final)
        if tokens and not self._tokenizer.has_text(tokens[0]):
            text += self._mark(self._tokenizer.decode(tokens))
        if found := [at for stop in self._stops if (at := text.find(stop)) >= 0]:
            self.stopped, safe = True, min(found)
        else:
            longest = 0 if final else max(map(len, self._stops))
            starts = range(max(0, len(text) - longest), len(text))
            safe = next((at for at in starts if any(s.startswith(text[at:]) for s in self._stops)), len(text))
        self._held = text[safe:]
        return text[:safe].translate(dict.fromkeys(map(ord, self._marks.values())))

    def _text(self, tokenizer: FrozenTokenizer, tokens: Sequence[int], final: bool) -> str:
        if self.specials is None:
            return self._decode(tokenizer, tokens, final)
        text = ""
        for has_text, run in itertools.groupby(tokens, tokenizer.has_text):
            if has_text:
                text += self._decode(tokenizer, list(run), False)
            else:
                self.specials += [(self._length + len(text), token) for token in run]
        text += self._decode(tokenizer, [], True) if final else ""
        self._length += len(text)
        return text

    def _decode(self, tokenizer: FrozenTokenizer, tokens: Sequence[int], final: bool) -> str:
        """The new text, without the replacement characters that a later byte may still complete."""
        if self._read is None:
            prompt = tokenizer.decode(self._window)
            self._prompt_tail = _trailing_replacements(prompt)
            self._read = len(prompt) - self._prompt_tail
        self._window += filter(tokenizer.has_text, tokens)
        text = tokenizer.decode(self._window)
        new = text[self._read : len(text) - (0 if final else _trailing_replacements(text))]
        self._read += len(new)
        self.is_mid_character = self._read < len(text)
        if len(self._window) > 2 * _WINDOW:
            del self._window[:-_WINDOW]
            self._read -= len(text) - len(tokenizer.decode(self._window))
        while new and self._prompt_tail:
            if new.startswith(REPLACEMENT):
                new, self._prompt_tail = new[1:], self._prompt_tail - 1
            else:
                self._prompt_tail = 0
        return new

    def _mark(self, special: str) -> str:
        """Special tokens leave no text. One in a stop string is matched as a surrogate, which no text has."""
        named = [stop for stop in self._stops if special and special in stop]
        if named and special not in self._marks:
            self._marks[special] = chr(0xD800 + len(self._marks))
            self._stops += [stop.replace(special, self._marks[special]) for stop in named]
        return self._marks.get(special, "")


def _trailing_replacements(text: str) -> int:
    tail = text[-_MAX_HELD:]
    return len(tail) - len(tail.rstrip(REPLACEMENT))


class TokenTexts:
    """The text that each token adds. Special tokens are spelt out.

    A character that is split over tokens belongs to the last of them.
    """

    def __init__(self, tokenizer: FrozenTokenizer, prompt: Sequence[int]) -> None:
        self._tokenizer, self._detokenizer = tokenizer, Detokenizer(tokenizer, prompt)
        self._held: list[tuple[str, str]] = []

    def read(self, tokens: Sequence[int], *, final: bool) -> list[str]:
        """The texts of the tokens that have had none yet. A last one that ends mid-character has to wait."""
        texts, tokenizer = self._held, self._tokenizer
        for token in tokens[len(texts) :]:
            special = "" if tokenizer.has_text(token) else tokenizer.decode([token])
            texts.append((self._detokenizer.feed([token]), special))
        self._held = []
        if texts and self._detokenizer.is_mid_character:
            text, special = texts.pop()
            if final:
                texts.append((text + self._detokenizer.feed([], final=True), special))
            else:
                self._held = [(text, special)]
        return [text + special for text, special in texts]

    def alternatives(self, top: Iterable[Iterable[int]]) -> dict[int, str]:
        return {token: self._tokenizer.decode([token]) for token in set[int]().union(*top)}


def token_texts(
    tokenizer: FrozenTokenizer, prompt: Sequence[int], tokens: Sequence[int], top: Iterable[Iterable[int]]
) -> tuple[list[str], dict[int, str]]:
    """The text that each token adds, and the text of each id in `top`."""
    texts = TokenTexts(tokenizer, prompt)
    return texts.read(tokens, final=True), texts.alternatives(top)
