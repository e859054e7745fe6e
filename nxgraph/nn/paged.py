"""Replacing a traced model's cache operations by writes and reads of pages, for one bucket."""

from collections.abc import Sequence
from typing import Any

from nxgraph.graph.composite import composite
from nxgraph.graph.node import Node
from nxgraph.graph.tensor import Tensor, tensor
from nxgraph.nn.attention import Mask, attention_scores, weighted_values
from nxgraph.nn.cache import ATTEND, KEY_POSITIONS, RECUR, SCORES, WRITE
from nxgraph.nn.kv_formats import KVFormat, stored_width
from nxgraph.nn.pages import Pool, StepInputs, write_tokens
from nxgraph.nn.recurrence.slots import RecurrentState
from nxgraph.nn.state import PageLayout
from nxgraph.ops import indexing
from nxgraph.ops.shapes import arange, concatenate


def _read(
    pool: Tensor, tables: Tensor, sequences: Tensor | None, positions: Tensor, format: KVFormat, mask: Mask
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Gather the keys and the values, how far each key lies behind each query, and whether it is visible."""
    tables = tables if sequences is None else indexing.gather(tables, sequences, 0)
    keys, values = format.decode(indexing.gather(pool, tables, 0).reshape(len(tables), -1, *pool.shape[2:]))
    q_pos, k_pos = positions.reshape(len(tables), 1, -1, 1), arange(keys.shape[1])
    return keys, values, (distances := q_pos - k_pos), mask.visible(q_pos, k_pos, distances)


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
    k: Tensor | None,
    v: Tensor | None,
    pool: Tensor,
    positions: Tensor,
    slots: Tensor | None,
    tables: Tensor,
    sequences: Tensor | None,
    slopes: Tensor | None,
    first_head: Tensor | None,
    format: KVFormat,
    scale: float,
    mask: Mask,
    softcap: float | None,
    sinks: Tensor | None = None,
    only_scores: bool = False,
) -> tuple[Tensor, Tensor]:
    """Write the tokens and attend, as one operation that a kernel can replace. Returns the new pool too.

    Without `k` and `slots` it only reads, but still passes the pool on, so that later writes wait for it.
    With `only_scores` it stops at the scores, for `paged_values`. Those of hidden keys are unspecified.
    """
    own = _token_major(pool, first_head, format)
    if k is not None and slots is not None:
        own = write_tokens(own, slots, format.encode(k, v, pool.dtype))
        pool = _put_back(own, pool, first_head, format)
    keys, values, distances, visible = _read(own, tables, sequences, positions, format, mask)
    scores = attention_scores(format.queries(q), keys, distances, slopes, scale, softcap)
    if only_scores:
        return _by_token(scores, sequences), pool
    return weighted_values(scores, values, visible, sinks), pool


@composite
def paged_values(
    scores: Tensor,
    pool: Tensor,
    positions: Tensor,
    tables: Tensor,
    sequences: Tensor | None,
    first_head: Tensor,
    format: KVFormat,
    mask: Mask,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """The rest of attention, from its scores. It passes the pool on, so that later writes wait for it."""
    own = _token_major(pool, first_head, format)
    _, values, _, visible = _read(own, tables, sequences, positions, format, mask)
    return weighted_values(_by_token(scores, sequences), values, visible, sinks), pool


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
        # The values and which of them are visible, by pool and mask, are kept from SCORES for VALUES.
        self._values: dict[tuple[int, Mask], tuple[Tensor, Tensor]] = {}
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
        arguments = dict(node.attrs)
        arguments |= zip(arguments.pop("names"), rest, strict=True)
        k, v = self._keys_and_values(index, arguments.pop("value_width"))
        if node.op == ATTEND:
            return self._attend(index, k, v, **arguments)
        if node.op == SCORES:
            return self._scores(index, k, v, **arguments)
        return self._weigh(index, **arguments)

    def _store(self, pool: Pool, entries: Tensor) -> Tensor:
        """Write this step's entries to a token-major pool, and return its buffer."""
        self.buffers[pool.buffer] = write_tokens(
            self.buffers[pool.buffer], self.inputs.slots[pool.policy], entries
        )
        return self.buffers[pool.buffer]

    def _keys_and_values(self, index: int, value_width: int) -> tuple[Tensor | None, Tensor | None]:
        """What a read has to write first. Only a pool's first read writes, and a latent has no `v`."""
        if index not in self._unwritten:
            return None, None
        k, *v = self._unwritten.pop(index)
        key_width = k.shape[2] if v else k.shape[2] - value_width
        self._formats[index] = KVFormat(
            self.pools[index].dtype, k.dtype, k.shape[1], key_width, value_width, latent=not v
        )
        return k, v[0] if v else None

    def _attend(
        self,
        index: int,
        k: Tensor | None,
        v: Tensor | None,
        q: Tensor,
        slopes: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        inputs, pool = self.inputs, self.pools[index]
        slots = None if k is None else inputs.slots[pool.policy]
        places = (inputs.positions, slots, inputs.block_tables[pool.policy], inputs.sequences)
        # The first head is an operand, so that all layers share one trace of the definition.
        first_head = tensor(pool.first_head) if pool.layout is PageLayout.KEYS_TRANSPOSED else None
        out, self.buffers[pool.buffer] = paged_attention(
            q, k, v, self.buffers[pool.buffer], *places, slopes, first_head, self._formats[index], **options
        )
        return out

    def _scores(
        self,
        index: int,
        k: Tensor | None,
        v: Tensor | None,
        q: Tensor,
        slopes: Tensor | None = None,
        **options: Any,
    ) -> Tensor:
        inputs, pool, format = self.inputs, self.pools[index], self._formats[index]
        if pool.layout is PageLayout.KEYS_TRANSPOSED:
            return self._attend(index, k, v, q, slopes, only_scores=True, **options)
        pages, tables, mask = self.buffers[pool.buffer], inputs.block_tables[pool.policy], options["mask"]
        if k is not None:
            pages = self._store(pool, format.encode(k, v, pages.dtype))
        keys, values, distances, visible = _read(
            pages, tables, inputs.sequences, inputs.positions, format, mask
        )
        self._values[index, mask] = values, visible
        scores = attention_scores(
            format.queries(q), keys, distances, slopes, options["scale"], options["softcap"]
        )
        return _by_token(scores, inputs.sequences)

    def _weigh(self, index: int, scores: Tensor, mask: Mask, sinks: Tensor | None = None) -> Tensor:
        inputs, pool = self.inputs, self.pools[index]
        if pool.layout is PageLayout.TOKEN_MAJOR:
            return weighted_values(_by_token(scores, inputs.sequences), *self._values[index, mask], sinks)
        places = (
            inputs.positions,
            inputs.block_tables[pool.policy],
            inputs.sequences,
            tensor(pool.first_head),
        )
        out, self.buffers[pool.buffer] = paged_values(
            scores, self.buffers[pool.buffer], *places, self._formats[index], mask, sinks
        )
        return out
