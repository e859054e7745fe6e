"""One step's inputs and outputs as plain data, and the arrays that carry them to the devices.

The host packs a `Batch` into a few arrays, and the programs unpack them. Both sides are in this file.
"""

from array import array
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeAlias

import numpy as np

from nxgraph.backends.protocol import Bucketing
from nxgraph.graph.dtypes import Array, float32, int32, uint8
from nxgraph.graph.node import Spec
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.pages import PageList, RunLayout, Runs, StepInputs
from nxgraph.nn.sampler import BANNED, SEEN, block_size
from nxgraph.nn.state import SNAPSHOTS, Policy
from nxgraph.ops.elementwise import maximum, where
from nxgraph.ops.indexing import gather
from nxgraph.programs.buckets import Bucket, HeadBucket
from nxgraph.programs.edits import Edits, Span
from nxgraph.util.arithmetic import ceil_div

PoolSizes: TypeAlias = Mapping[Policy, int]  # in pages, the scratch page included


def pending(token_index: int) -> int:
    """The id that stands for the token that the step before chooses, while that is still on the device."""
    return -1 - token_index


def resolve_pending(ids: Tensor, previous: Tensor) -> Tensor:
    """Replace each pending id by its token in `previous`, or by 0 if that step chose none."""
    return maximum(where(ids < 0, gather(previous, maximum(-1 - ids, 0), 0), ids), 0)


class Chunk(NamedTuple):
    """The consecutive tokens that one sequence has in a step."""

    token_ids: list[int]  # or the result of `pending`
    start: int  # the position of the first
    rope_length: int  # the least length that the sequence counts as having
    block_tables: Mapping[Policy, list[int]]
    # The slot of the recurrent state after each number of tokens. The step reads the one at `start`, and
    # writes those within the chunk and at its end.
    states: Mapping[int, int] = {}
    adapter: int = 0  # numbered from 1, with 0 for the base model
    edits: Edits | None = None


class Sampling(NamedTuple):
    """How a token is drawn, if not greedily."""

    temperature: float
    top_k: int
    top_p: float
    min_p: float
    noise: Array  # exponential, 2 * block_size(vocab_size) values


class Scored(NamedTuple):
    """A token whose log-probability a row returns, with those of the likeliest few."""

    token: int
    alternatives: int


class TokenScores(NamedTuple):
    logprob: float
    top: dict[int, float]
    is_greedy: bool


class SamplingRow(NamedTuple):
    """A token of the step whose logits are computed, and from which the next token is chosen."""

    token_index: int  # among all the step's tokens
    sampling: Sampling | None = None
    repetition_penalty: float = 1
    penalized: Sequence[int] = ()
    banned: Sequence[int] = ()
    return_logits: bool = False
    scored: Scored | None = None
    adapter: int = 0
    forbidden: Array | None = None  # for each id, whether a constraint bans it

    @property
    def is_masked(self) -> bool:
        return bool(self.penalized or self.banned) or self.forbidden is not None


class PageCopy(NamedTuple):
    policy: Policy
    source: int
    destination: int


class Batch(NamedTuple):
    """Everything that the runner needs for one step. It first resizes the pools and copies pages."""

    bucket: Bucket
    chunks: Sequence[Chunk]
    rows: Sequence[SamplingRow]
    pool_sizes: PoolSizes
    page_copies: Sequence[PageCopy] = ()
    return_hidden: bool = False
    taps: tuple[str, ...] = ()
    draft: bool = False  # whether it runs on the 4-bit copy of the weights

    @property
    def num_tokens(self) -> int:
        return sum([len(chunk.token_ids) for chunk in self.chunks])

    def edited_spans(self) -> list[Span]:
        spans, offset = [], 0
        for chunk in self.chunks:
            if chunk.edits:
                spans.append(Span(chunk.edits, offset, chunk.start, len(chunk.token_ids)))
            offset += len(chunk.token_ids)
        return spans


class RowOutput(NamedTuple):
    token: int  # or the sampler's NOT_FINITE
    logits: Array | None = None
    scores: TokenScores | None = None
    taps: Mapping[str, Array] = {}  # those of the head


class StepOutput(NamedTuple):
    rows: Sequence[RowOutput]
    hidden: Array | None = None  # [tokens, width]
    taps: Mapping[str, Array] = {}  # those of the body, for all the step's tokens
    margins: Sequence[float] = ()  # of a draft's tokens: how far the logits are from choosing others
    late_rows: Sequence[int] = ()  # those whose token took a second program, so that no pending id got it


class StepLayout:
    """Where each of a bucket's integers lies in the step's one input array."""

    def __init__(
        self,
        bucket: Bucket,
        policies: Sequence[Policy],
        page_size: int,
        bucketing: Bucketing,
        *,
        has_adapters: bool = False,
    ) -> None:
        self._bucket, self._page_size, self._bucketing = bucket, page_size, bucketing
        # The CPU kernels compute copies of the last token only once, so there they are the padding.
        self._repeat = bucketing is Bucketing.RAGGED
        is_recurrent, policies = SNAPSHOTS in policies, [policy for policy in policies if policy != SNAPSHOTS]
        self.table_width = ceil_div(bucket.longest or bucket.length, page_size)
        self._size = 0
        self._ids, self._positions, self._lengths, self._sequences = (
            self._field(bucket.num_tokens) for _ in range(4)
        )
        self._slots = {policy: self._field(bucket.num_tokens) for policy in policies}
        self._tables = {policy: self._field(bucket.num_tables * self.table_width) for policy in policies}
        self._lists = {
            policy: [self._field(bucket.num_readers * self._pages_each(policy)) for _ in PageList._fields]
            for policy in policies
            if not self._repeat
        }
        self._runs = [self._field(bucket.num_tokens) for _ in Runs._fields if is_recurrent]
        self._adapters = [self._field(bucket.num_tokens)] if has_adapters else []
        self.spec = Spec((self._size,), int32)

    def _field(self, size: int) -> slice:
        self._size += size
        return slice(self._size - size, self._size)

    def _pages_each(self, policy: Policy) -> int:
        """The list's room for each reader. A window may begin and end within a page."""
        pages = ceil_div(self._bucket.length, self._page_size)
        if not policy.window:
            return pages
        return min(pages, ceil_div(policy.window - 1, self._page_size) + 1)

    def pack(self, chunks: Sequence[Chunk]) -> Array:
        """Unless it repeats the last token, padding is zeros, and so writes to the scratch page."""
        # Not numpy: the weights have just swept the CPU's caches, and then each of its calls is slow.
        integers, page, width = array("i", bytes(4 * self._size)), self._page_size, self.table_width

        def put(field: slice, offset: int, values: Sequence[int]) -> None:
            integers[field.start + offset : field.start + offset + len(values)] = array("i", values)

        at, listed = 0, dict.fromkeys(self._lists, 0)
        for row, (ids, start, rope_length, tables, states, adapter, _) in enumerate(chunks):
            positions = range(start, start + len(ids))
            put(self._ids, at, ids)
            put(self._positions, at, positions)
            put(self._lengths, at, [max(rope_length, position + 1) for position in positions])
            put(self._sequences, at, [row] * len(ids))
            for field in self._adapters:
                put(field, at, [adapter] * len(ids))
            for policy, table in tables.items():
                put(self._slots[policy], at, [table[n // page] * page + n % page for n in positions])
                put(self._tables[policy], row * width, table[:width])
            for policy, fields in self._lists.items():
                first, stop = policy.first_needed(start) // page, ceil_div(start, page)
                pages, starts = tables[policy][first:stop], range(first * page, stop * page, page)
                for reader in [row] if self._bucket.shares_keys else range(at, at + len(ids)):
                    columns = (pages, starts, [start] * len(pages), [reader] * len(pages))
                    for field, column in zip(fields, columns, strict=True):
                        put(field, listed[policy], column)
                    listed[policy] += len(pages)
            cuts = [start, *sorted([n for n in states if start < n <= positions.stop])]
            for begin, end in pairwise(cuts):
                numbers = (states.get(begin, 0), states[end], at + end - start)
                for field, number in zip(self._runs, numbers, strict=True):
                    put(field, at + begin - start, [number] * (end - begin))
            at += len(ids)
        if self._bucket.is_prefill:  # A score function then gives the padding no keys of its own.
            put(self._positions, at, [positions[-1]] * (self._bucket.num_tokens - at))
        if self._repeat and (padding := self._bucket.num_tokens - at):
            repeated = (self._ids, self._positions, self._lengths, self._sequences, *self._adapters)
            for field in (*repeated, *self._slots.values()):
                put(field, at, [integers[field.start + at - 1]] * padding)
        return np.frombuffer(integers, np.int32)

    def unpack(self, integers: Tensor) -> StepInputs:
        return StepInputs(
            ids=integers[self._ids],
            positions=integers[self._positions],
            lengths=integers[self._lengths],
            sequences=None if self._bucket.is_prefill else integers[self._sequences],
            slots={policy: integers[field] for policy, field in self._slots.items()},
            block_tables={
                p: integers[field].reshape(-1, self.table_width) for p, field in self._tables.items()
            },
            page_lists={p: PageList(*(integers[x] for x in fields)) for p, fields in self._lists.items()},
            shares_keys=self._bucket.shares_keys,
            runs=Runs(*(integers[field] for field in self._runs)) if self._runs else None,
            run_layout=self._run_layout(),
            has_loops=self._bucketing is not Bucketing.AHEAD_OF_TIME,
            adapters=integers[self._adapters[0]] if self._adapters else None,
        )

    def _run_layout(self) -> RunLayout:
        if self._bucketing is Bucketing.RAGGED:
            return RunLayout.ANY
        if self._bucket.is_prefill:
            return RunLayout.ONE
        return RunLayout.SEQUENTIAL if self._bucket.is_sequential else RunLayout.INDEPENDENT


class HeadInputs(NamedTuple):
    is_masked: Tensor  # whether the row bans or penalises any token
    repetition_penalty: Tensor
    params: Tensor | None  # [rows, 4]: temperature, top-k, top-p and min-p
    noise: Tensor | None  # [rows, 2, block size]


class HeadLayout:
    """The head's two inputs besides hidden states: a table of sampling parameters, and the token mask.

    Each has a line for every hidden state, and a row's `token_index` is its line.
    """

    _MASKED, _PENALTY, _PARAMS = 0, 1, slice(2, 6)

    def __init__(self, bucket: HeadBucket, vocab_size: int, *, has_adapters: bool = False) -> None:
        self._samples, self._vocab_size = bucket.samples, vocab_size
        self._noise = slice(self._PARAMS.stop, self._PARAMS.stop + 2 * block_size(vocab_size))
        columns = self._noise.stop if bucket.samples else self._PARAMS.start
        self._adapter = columns if has_adapters else None
        self.params_spec = Spec((bucket.batch_size, columns + has_adapters), float32)
        self.mask_spec = Spec((bucket.batch_size, vocab_size), uint8)

    def pack_params(self, rows: Sequence[SamplingRow]) -> Array:
        table = np.ones(*self.params_spec)
        table[:, self._PARAMS.start : self._PARAMS.start + 1] = 0  # a temperature of 0 is greedy
        if self._adapter:
            table[:, self._adapter] = 0
            table[[row.token_index for row in rows], self._adapter] = [row.adapter for row in rows]
        for row in rows:
            line = table[row.token_index]
            line[self._MASKED], line[self._PENALTY] = row.is_masked, row.repetition_penalty
            if row.sampling:
                temperature, top_k, top_p, min_p, line[self._noise] = row.sampling
                # The floors keep float32 from flushing these to 0, which would mean something else.
                line[self._PARAMS] = (
                    max(temperature, 1e-30),
                    top_k if top_k < self._vocab_size else 0,
                    max(top_p, 1e-30),
                    min_p,
                )
        return table

    def pack_mask(self, rows: Sequence[SamplingRow]) -> Array | None:
        """The token mask of each row, or None if no row bans or penalises a token."""
        if not any(row.is_masked for row in rows):
            return None
        table = np.zeros(*self.mask_spec)
        for row in rows:
            line = table[row.token_index]
            if row.forbidden is not None:
                np.multiply(row.forbidden.view(uint8), BANNED, out=line)
            if seen := list(row.penalized):
                line[seen] = np.maximum(line[seen], SEEN)
            if row.banned:
                line[[token for token in row.banned if token < self._vocab_size]] = BANNED
        return table

    def adapters(self, table: Tensor) -> Tensor | None:
        return table[:, self._adapter].astype(int32) if self._adapter else None

    def unpack(self, table: Tensor) -> HeadInputs:
        is_masked, penalty = table[:, self._MASKED] > 0, table[:, self._PENALTY]
        if not self._samples:
            return HeadInputs(is_masked, penalty, None, None)
        return HeadInputs(
            is_masked, penalty, table[:, self._PARAMS], table[:, self._noise].reshape(len(table), 2, -1)
        )
