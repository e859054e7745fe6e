"""Replacing a traced model's cache operations by writes and reads of pages, for one bucket."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from nxgraph.graph.composite import composite
from nxgraph.graph.node import Node
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.attention import attention_scores, visible_keys, weighted_values
from nxgraph.nn.cache import ATTEND, KEY_POSITIONS, PREVIOUS, SCORES, WRITE
from nxgraph.nn.state import PageLayout, Policy
from nxgraph.ops import indexing
from nxgraph.ops.elementwise import maximum, where
from nxgraph.ops.shapes import arange, concatenate


class StepInputs(NamedTuple):
    """A step's integers, as tensors. Each policy has its own slots and block tables."""

    ids: Tensor
    positions: Tensor
    lengths: Tensor
    sequences: Tensor | None  # each token's row of the block tables, or None in a prefill of one sequence
    slots: Mapping[Policy, Tensor]  # where each token is written, counted over all of a pool's pages
    block_tables: Mapping[Policy, Tensor]  # [sequences, pages]


class Pool(NamedTuple):
    """Where one layer's state lies among the buffers of a step."""

    buffer: int
    first_head: int  # Layers that share a buffer each have some of its heads.
    policy: Policy
    layout: PageLayout


def _write(pool: Tensor, slots: Tensor, *parts: Tensor) -> Tensor:
    """Write each token at its slot of a token-major pool."""
    entries = (concatenate(parts, -1) if len(parts) > 1 else parts[0]).astype(pool.dtype)
    if len(slots) == 1:  # For a one-row scatter, XLA would copy the whole pool for each of its readers.
        slots, entries = concatenate([slots, slots]), concatenate([entries, entries])
    return indexing.scatter_rows(pool.reshape(-1, *entries.shape[1:]), slots, entries).reshape(pool.shape)


def _read(
    pool: Tensor, tables: Tensor, sequences: Tensor | None, q: Tensor, positions: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Gather the keys and values that the queries see, and how far each key lies behind each query."""
    tables = tables if sequences is None else indexing.gather(tables, sequences, 0)
    seen = indexing.gather(pool, tables, 0).reshape(len(tables), -1, *pool.shape[2:]).astype(q.dtype)
    distances = positions.reshape(len(tables), 1, -1, 1) - arange(seen.shape[1])
    return seen[..., : q.shape[-1]], seen[..., q.shape[-1] :], distances


def _to_token_major(pool: Tensor, key_width: int, value_width: int) -> Tensor:
    pages, heads, size = pool.shape
    cut = size // (key_width + value_width) * value_width
    values = pool[..., :cut].reshape(pages, heads, -1, value_width)
    keys = pool[..., cut:].reshape(pages, heads, key_width, -1).swapaxes(2, 3)
    return concatenate([keys, values], -1).swapaxes(1, 2)


def _to_keys_transposed(pool: Tensor, key_width: int) -> Tensor:
    by_head = pool.swapaxes(1, 2)
    keys, values = by_head[..., :key_width].swapaxes(2, 3), by_head[..., key_width:]
    return concatenate([values.flatten(2), keys.flatten(2)], -1)


@composite
def paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pool: Tensor,
    positions: Tensor,
    slots: Tensor,
    tables: Tensor,
    sequences: Tensor | None,
    slopes: Tensor | None,
    layout: PageLayout,
    first_head: int,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """Write the tokens and attend, as one operation that a kernel can replace. Returns the new pool too."""
    transposed, end = layout is PageLayout.KEYS_TRANSPOSED, first_head + k.shape[1]
    own = _to_token_major(pool[:, first_head:end], k.shape[-1], v.shape[-1]) if transposed else pool
    own = _write(own, slots, k, v)
    keys, values, distances = _read(own, tables, sequences, q, positions)
    scores = attention_scores(q, keys, distances, slopes, scale, softcap)
    out = weighted_values(scores, values, visible_keys(distances, window))
    if transposed:
        own = concatenate([pool[:, :first_head], _to_keys_transposed(own, k.shape[-1]), pool[:, end:]], 1)
    return out, own


class PagedState:
    """Expands the cache operations of one step. Afterwards `buffers` holds the written pools."""

    def __init__(
        self,
        inputs: StepInputs,
        buffers: Sequence[Tensor],
        pools: Sequence[Pool],
        page_size: int,
        num_keys: int,
    ) -> None:
        self.inputs, self.buffers, self.pools, self.num_keys = inputs, list(buffers), pools, num_keys
        self._page_size = page_size
        # A write waits for its pool's first read, so that attention can do both in one kernel.
        self._unwritten: dict[int, Sequence[Tensor]] = {}
        self._values: dict[int, tuple[Tensor, Tensor]] = {}  # by pool, kept from SCORES until VALUES
        self._previous_slots: dict[tuple[Policy, int], tuple[Tensor, Tensor]] = {}

    def expand(self, node: Node, operands: Sequence[Tensor]) -> Tensor:
        if node.op == KEY_POSITIONS:
            return arange(self.num_keys)
        if node.op == WRITE:
            self._unwritten[node.attrs["pool"]] = operands[1:]
            return operands[0]
        index, rest = node.operands[0].attrs["pool"], operands[1:]
        if node.op == PREVIOUS:
            return self._previous(index, node.attrs["count"]).astype(node.dtype)
        if node.op == ATTEND:
            return self._attend(index, *rest, **node.attrs)
        if node.op == SCORES:
            return self._by_token(self._scores(index, *rest, **node.attrs))
        values, distances = self._values.pop(index)
        return weighted_values(self._by_token(rest[0]), values, visible_keys(distances, node.attrs["window"]))

    def _written(self, index: int) -> Tensor:
        """The pool with this step's tokens in it, for a reader of the portable layout."""
        pool = self.pools[index]
        assert pool.layout is PageLayout.TOKEN_MAJOR, "only paged_attention knows other layouts"
        if parts := self._unwritten.pop(index, ()):
            self.buffers[pool.buffer] = _write(
                self.buffers[pool.buffer], self.inputs.slots[pool.policy], *parts
            )
        return self.buffers[pool.buffer]

    def _attend(self, index: int, q: Tensor, slopes: Tensor | None = None, **options: Any) -> Tensor:
        inputs, (buffer, first_head, policy, layout) = self.inputs, self.pools[index]
        k, v = self._unwritten.pop(index)
        places = (inputs.positions, inputs.slots[policy], inputs.block_tables[policy], inputs.sequences)
        out, self.buffers[buffer] = paged_attention(
            q, k, v, self.buffers[buffer], *places, slopes, layout, first_head, **options
        )
        return out

    def _scores(self, index: int, q: Tensor, slopes: Tensor | None = None, **options: Any) -> Tensor:
        inputs, tables = self.inputs, self.inputs.block_tables[self.pools[index].policy]
        keys, values, distances = _read(self._written(index), tables, inputs.sequences, q, inputs.positions)
        self._values[index] = values, distances
        return attention_scores(q, keys, distances, slopes, options["scale"], options["softcap"])

    def _by_token(self, scores: Tensor) -> Tensor:
        """Swap a prefill's [1, heads, tokens, keys] with the [tokens, heads, 1, keys] of a score function."""
        return scores.swapaxes(0, 2) if self.inputs.sequences is None else scores

    def _previous(self, index: int, count: int) -> Tensor:
        pool, key = self._written(index), (self.pools[index].policy, count)
        if key not in self._previous_slots:
            self._previous_slots[key] = self._find_previous(*key)
        slots, exists = self._previous_slots[key]
        entries = indexing.gather(pool.reshape(-1, *pool.shape[2:]), slots, 0)
        return where(exists.reshape(*slots.shape, *[1] * (pool.ndim - 2)), entries, False)

    def _find_previous(self, policy: Policy, count: int) -> tuple[Tensor, Tensor]:
        """The slots of the `count` tokens before each token, and whether the sequence has those tokens."""
        tables, sequences = self.inputs.block_tables[policy], self.inputs.sequences
        wanted = self.inputs.positions[:, None] + arange(-count, 0)
        positions = maximum(wanted, 0)
        columns = positions // self._page_size
        places = columns if sequences is None else sequences[:, None] * tables.shape[1] + columns
        pages = indexing.gather(tables.reshape(-1), places, 0)
        return positions + (pages - columns) * self._page_size, wanted >= 0
