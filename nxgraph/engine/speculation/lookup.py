"""Prompt lookup: drafts from where the text repeats itself."""

from nxgraph.engine.request import Request
from nxgraph.engine.scheduler import MOST_DRAFTS, Drafter

_NGRAM = 3
LONGEST_MATCH = MOST_DRAFTS + 1


class _Ngrams:
    """An index of where each n-gram of a growing sequence last ended."""

    def __init__(self) -> None:
        self._ends: dict[tuple[int, ...], int] = {}
        self._indexed = _NGRAM

    def match(self, tokens: list[int], most: int) -> tuple[int, list[int]]:
        """How many of the last tokens came before, up to LONGEST_MATCH, and `most` that followed them."""
        for end in range(self._indexed, len(tokens)):
            self._ends[tuple(tokens[end - _NGRAM : end])] = end
        self._indexed = max(self._indexed, len(tokens))
        end, matched = self._ends.get(tuple(tokens[-_NGRAM:]), 0), 0
        while matched < end and matched < LONGEST_MATCH and tokens[end - 1 - matched] == tokens[-1 - matched]:
            matched += 1
        # A continuation that reaches the end repeats itself.
        return matched, [tokens[end + n % (len(tokens) - end)] for n in range(most if matched else 0)]


class Lookup(Drafter):
    """Prompt lookup: proposes the tokens that followed the sequence's last n-gram when it came before."""

    def __init__(self) -> None:
        self._ngrams: dict[Request, _Ngrams] = {}

    def match(self, request: Request, most: int) -> tuple[int, list[int]]:
        if request not in self._ngrams:
            self._ngrams[request] = _Ngrams()
        return self._ngrams[request].match(request.tokens, most)

    def propose(self, room: dict[Request, int]) -> dict[Request, list[int]]:
        """A longer match gets more draft tokens."""
        matches = {request: self.match(request, most) for request, most in room.items()}
        return {request: tokens[: matched - 1] for request, (matched, tokens) in matches.items()}

    def forget(self, request: Request) -> None:
        self._ngrams.pop(request, None)

    def close(self) -> None:
        self._ngrams.clear()
