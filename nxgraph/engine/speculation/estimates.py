"""What drafting costs and gains, learned while generating. These estimates decide speed, never results."""

import bisect
from collections import defaultdict, deque
from collections.abc import Hashable
from itertools import accumulate
from statistics import median_low

_SAMPLES = 5  # A median of the latest few ignores a step that compiled or was interrupted.
_TRUSTED = 2
_LIFETIME = 200  # rounds, after which times are measured anew
_PRIOR_TRIES = 4
_DECAY = 0.99
_MARGINS = (0.15, 0.3, 0.6, 1.2, 2.4)
_MARGIN_PRIORS = (0.45, 0.55, 0.7, 0.85, 0.95, 0.99)


class Acceptance:
    """How often each kind of draft token is accepted. Old results fade, so a rejected kind is tried again."""

    def __init__(self) -> None:
        self._counts: dict[Hashable, tuple[float, float, int]] = {}  # accepted, tried, and in which round
        self.round = 0

    def _faded(self, kind: Hashable) -> tuple[float, float]:
        accepted, tried, round = self._counts.get(kind, (0, 0, 0))
        share = _DECAY ** (self.round - round)
        return accepted * share, tried * share

    def chance(self, kind: Hashable, prior: float) -> float:
        accepted, tried = self._faded(kind)
        return (accepted + prior * _PRIOR_TRIES) / (tried + _PRIOR_TRIES)

    def record(self, kind: Hashable, was_accepted: bool) -> None:
        accepted, tried = self._faded(kind)
        self._counts[kind] = (accepted + was_accepted, tried + 1, self.round)


def margin_class(margin: float) -> tuple[int, float]:
    """A class of draft tokens that won by about this margin, and a first guess of its acceptance."""
    index = bisect.bisect(_MARGINS, margin)
    return index, _MARGIN_PRIORS[index]


class Costs:
    """The seconds that steps take, for one number of sequences of about one length."""

    def __init__(self, sequences: int) -> None:
        self._sequences = sequences
        self._samples: dict[int, deque[float]] = defaultdict(lambda: deque(maxlen=_SAMPLES))
        self._seconds: dict[int, float] = {}  # by the step's tokens, with 0 for a draft step
        self._rounds = 0

    @property
    def known(self) -> bool:
        """Whether a step with no drafts has been timed. All else is judged against that."""
        return self._sequences in self._seconds

    @property
    def expired(self) -> bool:
        return self._rounds > _LIFETIME

    def record(self, tokens: int, seconds: float) -> None:
        """Note the time of a step of the model, or of a draft step if `tokens` is 0."""
        samples = self._samples[tokens]
        samples.append(seconds)
        self._rounds += tokens > 0
        if len(samples) >= _TRUSTED:
            self._seconds[tokens] = median_low(samples)

    @property
    def most_tokens(self) -> int:
        """Steps grow by one draft per sequence at a time, so that trying a size never costs much."""
        return max(self._seconds) + self._sequences

    @property
    def draft(self) -> float:
        return self._seconds.get(0) or 0.4 * self._seconds[self._sequences]

    def steps(self, most: int) -> list[float]:
        """The time of a step of each size up to `most`. No step takes longer than a larger one."""
        times = [self._seconds[self._sequences]] * (self._sequences + 1)
        for tokens in range(self._sequences + 1, most + 1):
            times.append(self._seconds.get(tokens) or times[-1] * (1 + min(0.1, 1 / tokens)))
        return list(accumulate(reversed(times), min))[::-1]
