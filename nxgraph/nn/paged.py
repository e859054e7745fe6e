"""Replacing a traced model's cache operations by writes and reads of pages, for one bucket."""

from collections.abc import Sequence
from typing import Any

from nxgraph.graph.composite import composite
from nxgraph.graph.node import Node
from nxgraph.graph.tensor import Tensor, tensor
from nxgraph.nn.attention import attention_scores, visible_keys, weighted_values
from nxgraph.nn.cache import ATTEND, KEY_POSITIONS, RECUR, SCORES, WRITE
from nxgraph.nn.kv_formats import KVFormat, stored_width
from nxgraph.nn.pages import Pool, StepInputs, write_tokens
from nxgraph.nn.recurrent.slots import RecurrentState
from nxgraph.nn.state import PageLayout
from nxgraph.ops import indexing
from nxgraph.ops.shapes import arange, concatenate


def _read(
    pool: Tensor, tables: Tensor, sequences: Tensor | None, positions: Tensor, format: KVFormat
) -> tuple[Tensor, Tensor, Tensor]:
    """Gather the keys and values that the queries see, and how far each key lies behind each query."""
    tables = tables if sequences is None else indexing.gather(tables, sequences, 0)
    keys, values = format.decode(indexing.gather(pool, tables, 0).reshape(len(tables), -1, *pool.shape[2:]))
    return keys, values, positions.reshape(len(tables), 1, -1, 1) - arange(keys.shape[1])


def _by_token(scores: Tensor, sequences: Tensor | None) -> Tensor:
    """Swap a prefill's [1, heads, tokens, keys] with the [tokens, heads, 1, keys] of a score function."""
    return scores.swapaxes(0, 2) if sequences is None else scores


def _token_major(pool: Tensor, first_head: Tensor | None, format: KVFormat) -> Tensor:
    """One layer's part of a buffer. Only a buffer in the layout KEYS_TRANSPOSED has a `first_head`."""
    if first_head is None:
        return pool
    own, pages = indexing.gather(pool, first_head + arange(format.heads), 1), len(pool)
    page_size = own.shape[2] // stored_width(format.key_width + format.value_width, format.dtype)
    cut = page_size * format.value_width
    values = own[..., :cut].reshape(pages, format.heads, page_size, format.value_width)
    keys = own[..., cut:].reshape(pages, format.heads, -1, page_size).swapaxes(2, 3)
    return concatenate([keys, values], -1).swapaxes(1, 2)


def _put_back(own: Tensor, pool: Tensor, first_head: Tensor | None, format: KVFormat) -> Tensor:
    """The reverse of `_token_major`."""
    if first_head is None:
        return own
    by_head, cut = own.transpose(2, 0, 1, 3), own.shape[-1] - format.value_width
    blocks = concatenate([by_head[..., cut:].flatten(2), by_head[..., :cut].swapaxes(2, 3).flatten(2)], -1)
    return indexing.scatter_rows(pool.swapaxes(0, 1), first_head + arange(format.heads), blocks).swapaxes(
        0, 1
    )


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
    first_head: Tensor | None,
    format: KVFormat,
    scale: float,
    window: int | None,
    softcap: float | None,
    only_scores: bool = False,
) -> tuple[Tensor, Tensor]:
    """Write the tokens and attend, as one operation that a kernel can replace. Returns the new pool too.

    With `only_scores` it stops at the scores, for `paged_values`. Those of hidden keys are unspecified.
    """
    own = write_tokens(_token_major(pool, first_head, format), slots, format.encode(k, v, pool.dtype))
    keys, values, distances = _read(own, tables, sequences, positions, format)
    scores = attention_scores(format.queries(q), keys, distances, slopes, scale, softcap)
    if only_scores:
        return _by_token(scores, sequences), _put_back(own, pool, first_head, format)
    out = weighted_values(scores, values, visible_keys(distances, window))
    return out, _put_back(own, pool, first_head, format)


@composite
def paged_values(
    scores: Tensor,
    pool: Tensor,
    positions: Tensor,
    tables: Tensor,
    sequences: Tensor | None,
    first_head: Tensor,
    format: KVFormat,
    window: int | None,
) -> tuple[Tensor, Tensor]:
    """The rest of attention, from its scores. It passes the pool on, so that later writes wait for it."""
    _, values, distances = _read(_token_major(pool, first_head, format), tables, sequences, positions, format)
    return weighted_values(_by_token(scores, sequences), values, visible_keys(distances, window)), pool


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
        # A write waits for its pool's first read, so that attention can do both in one kernel.
        self._unwritten: dict[int, Sequence[Tensor]] = {}
        self._formats: dict[int, KVFormat] = {}
        self._values: dict[int, tuple[Tensor, Tensor]] = {}  # by pool, kept from SCORES until VALUES
        self._recurrent = RecurrentState(inputs, self.buffers, pools, page_size)

    def expand(self, node: Node, operands: Sequence[Tensor]) -> Tensor:
        if node.op == KEY_POSITIONS:
            return arange(self.num_keys)
        if node.op == RECUR:
            return self._recurrent.expand(operands[1:], **node.attrs).astype(node.dtype)
        if node.op == WRITE:
            self._unwritten[node.attrs["pool"]] = operands[1:]
            return operands[0]
        index, rest = node.operands[0].attrs["pool"], operands[1:]
        if node.op == ATTEND:
            return self._attend(index, *rest, **node.attrs)
        if node.op == SCORES:
            return self._scores(index, *rest, **node.attrs)
        return self._weigh(index, rest[0], node.attrs["window"])

    def _store(self, pool: Pool, entries: Tensor) -> Tensor:
        """Write this step's entries to a token-major pool, and return its buffer."""
        self.buffers[pool.buffer] = write_tokens(
            self.buffers[pool.buffer], self.inputs.slots[pool.policy], entries
        )
        return self.buffers[pool.buffer]

    def _keys_and_values(self, index: int) -> tuple[Tensor, Tensor, KVFormat]:
        k, v = self._unwritten.pop(index)
        self._formats[index] = KVFormat(self.pools[index].dtype, k.dtype, k.shape[1], k.shape[2], v.shape[2])
        return k, v, self._formats[index]

    def _attend(self, index: int, q: Tensor, slopes: Tensor | None = None, **options: Any) -> Tensor:
        inputs, pool, (k, v, format) = self.inputs, self.pools[index], self._keys_and_values(index)
        places = (
            inputs.positions,
            inputs.slots[pool.policy],
            inputs.block_tables[pool.policy],
            inputs.sequences,
        )
        # The first head is an operand, so that all layers share one trace of the definition.
        first_head = tensor(pool.first_head) if pool.layout is PageLayout.KEYS_TRANSPOSED else None
        out, self.buffers[pool.buffer] = paged_attention(
            q, k, v, self.buffers[pool.buffer], *places, slopes, first_head, format, **options
        )
        return out

    def _scores(self, index: int, q: Tensor, slopes: Tensor | None = None, **options: Any) -> Tensor:
        inputs, pool = self.inputs, self.pools[index]
        if pool.layout is PageLayout.KEYS_TRANSPOSED:
            return self._attend(index, q, slopes, only_scores=True, **options)
        k, v, format = self._keys_and_values(index)
        pages = self._store(pool, format.encode(k, v, self.buffers[pool.buffer].dtype))
        tables = inputs.block_tables[pool.policy]
        keys, values, distances = _read(pages, tables, inputs.sequences, inputs.positions, format)
        self._values[index] = values, distances
        scores = attention_scores(
            format.queries(q), keys, distances, slopes, options["scale"], options["softcap"]
        )
        return _by_token(scores, inputs.sequences)

    def _weigh(self, index: int, scores: Tensor, window: int | None) -> Tensor:
        inputs, pool = self.inputs, self.pools[index]
        if pool.layout is PageLayout.TOKEN_MAJOR:
            values, distances = self._values.pop(index)
            return weighted_values(
                _by_token(scores, inputs.sequences), values, visible_keys(distances, window)
            )
        places = (
            inputs.positions,
            inputs.block_tables[pool.policy],
            inputs.sequences,
            tensor(pool.first_head),
        )
        out, self.buffers[pool.buffer] = paged_values(
            scores, self.buffers[pool.buffer], *places, self._formats[index], window
        )
        return out
