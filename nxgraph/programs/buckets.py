"""The shapes that programs are compiled for."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from nxgraph.backends.protocol import Bucketing
from nxgraph.programs.limits import Limits

# The kernels skip the padding of a step, so a few sizes are enough. All drafts are verified in one of them.
_RAGGED: tuple[int, ...] = (1, 8, 16, 32, 64, 128, 192, 256, 384, 512)
_HEAD_BATCH = 64  # This bounds the memory that logits take.


class Bucket(NamedTuple):
    """The shape of a step: its new tokens, and its block tables, which each cover `length` tokens."""

    num_tokens: int
    num_tables: int
    length: int
    is_prefill: bool = False  # whether all the tokens belong to one sequence
    is_sequential: bool = False  # whether recurrent layers take one token after another, to verify drafts

    @property
    def name(self) -> str:
        kind = "prefill" if self.is_prefill else "verify" if self.is_sequential else "step"
        return f"{kind}_{self.num_tokens}x{self.length}"


class HeadBucket(NamedTuple):
    """The shape of a head program, which chooses a token for `batch_size` of `num_tokens` hidden states."""

    num_tokens: int
    batch_size: int
    samples: bool

    @property
    def name(self) -> str:
        return f"{'sample' if self.samples else 'greedy'}_{self.batch_size}of{self.num_tokens}"


def _round_up(sizes: Sequence[int], size: int) -> int:
    return sizes[bisect_left(sizes, size)]


def _geometric(first: int, factor: int, last: int) -> tuple[int, ...]:
    return (first, *_geometric(first * factor, factor, last)) if first < last else (last,)


@dataclass(frozen=True)
class Buckets:
    max_batch: int
    lengths: tuple[int, ...]  # `max_length` is always included as the last.
    step_sizes: tuple[int, ...]  # the tokens in a step of several sequences
    prefill_sizes: tuple[int, ...]  # the tokens in a step of one prompt; empty if prompts join other steps
    head_sizes: tuple[int, ...]  # the rows that the head turns into logits at once
    padded_tokens: int = 1  # Steps pad their output to this, so that one head program serves them all.
    is_recurrent: bool = False

    @staticmethod
    def choose(bucketing: Bucketing, limits: Limits) -> Buckets:
        longest, batch = limits.max_length, limits.max_batch
        given = limits.buckets and (*sorted({n for n in limits.buckets if n < longest}), longest)
        match bucketing:
            case Bucketing.AHEAD_OF_TIME:
                chunk = min(256, longest)
                few = (*(n for n in (longest // 16, longest // 4) if n >= chunk), longest)
                return Buckets(batch, given or few, (batch,), (chunk,), (batch,), max(chunk, batch))
            case Bucketing.RAGGED:
                steps = (*_RAGGED, batch) if batch > _RAGGED[-1] else _RAGGED
                heads = _RAGGED[: _RAGGED.index(_HEAD_BATCH) + 1]
                return Buckets(batch, given or _geometric(4096, 4, longest), steps, (), heads)
            case Bucketing.PADDED:
                steps, chunks = _geometric(1, 2, max(batch, 8)), _geometric(16, 4, min(256, longest))
                heads = _geometric(1, 4, _HEAD_BATCH)
                return Buckets(batch, given or _geometric(128, 2, longest), steps, chunks, heads)

    @property
    def most_tokens(self) -> int:
        return max(self.step_sizes + self.prefill_sizes)

    def step(self, tokens: int, length: int, *, has_drafts: bool = False) -> Bucket:
        size = _round_up(self.step_sizes, tokens)
        is_sequential = has_drafts and self.is_recurrent and size > 1 and bool(self.prefill_sizes)
        return Bucket(size, min(size, self.max_batch), _round_up(self.lengths, length), False, is_sequential)

    def prefill(self, tokens: int, length: int) -> Bucket:
        if tokens == 1:
            return self.step(tokens, length)
        return Bucket(
            _round_up(self.prefill_sizes, tokens), 1, _round_up(self.lengths, length), is_prefill=True
        )

    def head(self, rows: int, *, samples: bool = False, tokens: int = 1) -> HeadBucket:
        """The head for `rows` of the hidden states of a step of `tokens`."""
        return HeadBucket(max(tokens, self.padded_tokens), _round_up(self.head_sizes, rows), samples)

    def all(self) -> list[Bucket]:
        prefills = [self.prefill(tokens, length) for tokens in self.prefill_sizes for length in self.lengths]
        steps = [
            self.step(tokens, length, has_drafts=has_drafts)
            for has_drafts in (False, True)
            for tokens in self.step_sizes
            for length in self.lengths
        ]
        return list(dict.fromkeys(prefills + steps))
