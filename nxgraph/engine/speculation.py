"""Guessing next tokens. A guess is kept only if the model chooses it too, so results never change."""

import warnings
from dataclasses import replace
from itertools import takewhile

from nxgraph.engine.core import EngineCore
from nxgraph.engine.request import Request

_NGRAM = 3
_MODEL_DRAFTS = 4


class _Ngrams:
    """Where each n-gram of a growing sequence last ended."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = _NGRAM

    def continuation(self, tokens: list[int], most: int) -> list[int]:
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - _NGRAM : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        end, matched = self._ends.get(tuple(tokens[-_NGRAM:]), 0), 0
        while matched < end and matched <= most and tokens[end - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        # The longer the match, the likelier it goes on. One that reaches the end repeats itself.
        return [tokens[end + n % (len(tokens) - end)] for n in range(min(matched - 1, most))]


class Lookup:
    """Guesses that the text goes on as it did the last time it ended like this."""

    def __init__(self) -> None:
        self._ngrams: dict[Request, _Ngrams] = {}

    def propose(self, room: dict[Request, int]) -> dict[Request, list[int]]:
        return {
            request: self._ngrams.setdefault(request, _Ngrams()).continuation(request.tokens, most)
            for request, most in room.items()
        }

    def forget(self, request: Request) -> None:
        self._ngrams.pop(request, None)

    def close(self) -> None:
        self._ngrams.clear()


class DraftModel:
    """Asks a smaller model. It gets the same random draws, so it tends to agree when sampling too.

    If it fails once, it is closed and guesses no more.
    """

    def __init__(self, core: EngineCore, vocab_size: int) -> None:
        """`vocab_size` is the target's, which may be padded to another size than the draft's."""
        self.core, self._vocab_size = core, vocab_size
        self._own_vocab_size = core.runner.programs.model.vocab_size
        self._latest: dict[Request, Request] = {}
        self._closed = False

    def propose(self, room: dict[Request, int]) -> dict[Request, list[int]]:
        if self._closed:
            return {}
        guesses = {}
        for request, most in room.items():
            count = min(most, _MODEL_DRAFTS, self.core.max_length - len(request.tokens))
            if count > 0:
                settings = replace(request.params, max_new_tokens=count, min_new_tokens=0, logprobs=None)
                guesses[request] = Request(
                    self._readable(request.tokens), settings, parent=self._latest.get(request), keep=True
                )
                self.core.scheduler.add(guesses[request])
        while self.core.scheduler.busy:
            self.core.step()
        for guess in guesses.values():
            if error := guess.done.exception():
                self.close()
                warnings.warn(
                    f"the draft model failed, so nxgraph goes on without it: {error!r}", stacklevel=1
                )
                return {}
        for request, guess in guesses.items():
            self.forget(request)
            self._latest[request] = guess
        return {
            request: list(takewhile(lambda token: token < self._vocab_size, guess.new_tokens))
            for request, guess in guesses.items()
        }

    def _readable(self, tokens: list[int]) -> list[int]:
        """The tokens, with 0 for each that the draft lacks. That can only make its guesses worse."""
        size = self._own_vocab_size
        return tokens if size >= self._vocab_size else [token if token < size else 0 for token in tokens]

    def forget(self, request: Request) -> None:
        if guess := self._latest.pop(request, None):
            self.core.scheduler.cancel(guess)

    def close(self) -> None:
        self._closed = True
        self._latest.clear()
        self.core.close()
