"""The shapes that programs are compiled for."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nxgraph.backends.protocol import Platform

_FINE: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_MOST_PADDING = 24  # tokens; more of it costs more than a second step
_HEAD_ROWS = 64  # bounds the memory that logits take


class Bucket(NamedTuple):
    """`tokens` new tokens in `rows` page tables of `length`: one table for all of them, or one for each."""

    rows: int
    tokens: int
    length: int

    @property
    def name(self) -> str:
        return f"{'step' if self.rows == self.tokens else 'prefill'}_{self.tokens}x{self.length}"


def _up(sizes: Sequence[int], size: int) -> int:
    return sizes[bisect_left(sizes, size)]


def _ladder(first: int, factor: int, last: int) -> tuple[int, ...]:
    return (first, *_ladder(first * factor, factor, last)) if first < last else (last,)


@dataclass(frozen=True)
class Buckets:
    lengths: tuple[int, ...]
    steps: tuple[int, ...]  # tokens in a step that has a table for each
    chunks: tuple[int, ...]  # tokens in a step of one sequence; none where steps take prompts too
    heads: tuple[int, ...]  # rows that the head turns into logits at once
    hidden_rows: int = 1  # steps pad their output to this, so that one head program serves them all

    @staticmethod
    def plan(
        platform: Platform, ragged: bool, max_length: int, max_batch: int, lengths: Sequence[int] | None
    ) -> Buckets:
        given = (*sorted({n for n in lengths if n < max_length}), max_length) if lengths else None
        if platform.ahead_of_time:
            chunk = min(256, max_length)
            few = (*(n for n in (max_length // 16, max_length // 4) if n >= chunk), max_length)
            return Buckets(given or few, (max_batch,), (chunk,), (max_batch,), max(chunk, max_batch))
        if ragged:
            steps = (*_FINE, max_batch) if max_batch > _FINE[-1] else _FINE
            return Buckets(
                given or _ladder(4096, 4, max_length), steps, (), _FINE[: _FINE.index(_HEAD_ROWS) + 1]
            )
        steps, chunks = _ladder(1, 2, max(max_batch, 8)), _ladder(16, 4, min(256, max_length))
        return Buckets(given or _ladder(128, 2, max_length), steps, chunks, _ladder(1, 4, _HEAD_ROWS))

    @property
    def most_tokens(self) -> int:
        return max(self.steps + self.chunks)

    def step(self, tokens: int, length: int) -> Bucket:
        size = _up(self.steps, tokens)
        return Bucket(size, size, _up(self.lengths, length))

    def chunk(self, tokens: int, length: int) -> Bucket:
        return Bucket(1, _up(self.chunks, tokens), _up(self.lengths, length))

    def head(self, rows: int) -> int:
        return _up(self.heads, rows)

    def trimmed(self, tokens: int) -> int:
        """How many of `tokens` a step should take, so as not to waste its time on padding."""
        if tokens < self.steps[-1] and _up(self.steps, tokens) - tokens <= _MOST_PADDING:
            return tokens
        return self.steps[bisect_right(self.steps, tokens) - 1]

    def all(self) -> list[Bucket]:
        shapes = [(1, tokens) for tokens in self.chunks] + [(tokens, tokens) for tokens in self.steps]
        return list(dict.fromkeys(Bucket(*shape, length) for shape in shapes for length in self.lengths))
