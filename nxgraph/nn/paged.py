"""Attention over the pages of one bucket, in the place of a traced model's cache operations."""

from collections.abc import Mapping, Sequence

from nxgraph.graph.composite import composite
from nxgraph.graph.node import Node
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.attention import attention_scores, visible_keys, weighted_values
from nxgraph.nn.cache import ATTEND, KEY_POSITIONS, VALUES
from nxgraph.ops import indexing
from nxgraph.ops.shapes import arange, concatenate


def _write(pool: Tensor, slots: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Write each token at its slot of `pool`, which is [pages, page size, heads, K and V]."""
    entries = concatenate([k, v], -1).astype(pool.dtype)
    if len(slots) == 1:  # XLA makes a slice update of a one-row scatter, and copies the pool for each reader
        slots, entries = concatenate([slots, slots]), concatenate([entries, entries])
    return indexing.scatter_rows(pool.reshape(-1, *entries.shape[1:]), slots, entries).reshape(pool.shape)


def _read(pool: Tensor, tables: Tensor, q: Tensor, positions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The keys and values of each table, and how far each key lies behind each query."""
    seen = indexing.gather(pool, tables, 0).reshape(len(tables), -1, *pool.shape[2:]).astype(q.dtype)
    back = positions.reshape(len(tables), 1, -1, 1) - arange(seen.shape[1])
    return seen[..., : q.shape[-1]], seen[..., q.shape[-1] :], back


@composite
def _paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pool: Tensor,
    positions: Tensor,
    slots: Tensor,
    tables: Tensor,
    slopes: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor]:
    """Write the tokens, then attend through `tables`, which has one row for all tokens or one for each."""
    pool = _write(pool, slots, k, v)
    keys, values, back = _read(pool, tables, q, positions)
    scores = attention_scores(q, keys, back, slopes, scale, softcap)
    return weighted_values(scores, values, visible_keys(back, window)), pool


class Pages:
    """A step's view of the paged cache: a pool for each layer, and slots and tables for each window size."""

    def __init__(
        self,
        pools: Sequence[Tensor],
        slots: Mapping[int | None, Tensor],
        tables: Mapping[int | None, Tensor],
        keys: int,
    ) -> None:
        self.pools, self.keys = list(pools), keys  # each pool is replaced as it is written
        self._slots, self._tables = slots, tables
        self._values: dict[int, tuple[Tensor, Tensor]] = {}  # of layers whose score function is under way

    def expand(self, node: Node, operands: Sequence[Tensor]) -> Tensor:
        if node.op == KEY_POSITIONS:
            return arange(self.keys)
        layer, scale, window, softcap = (node.attrs[name] for name in ("layer", "scale", "window", "softcap"))
        pool, slots, tables = self.pools[layer], self._slots[window], self._tables[window]
        if node.op == VALUES:
            (values, back), scores = self._values.pop(layer), operands[1]
            scores = scores.swapaxes(0, 2) if len(tables) < len(scores) else scores
            return weighted_values(scores, values, visible_keys(back, window))
        positions, q, k, v, *rest = operands
        slopes = rest[0] if rest else None
        if node.op == ATTEND:
            out, self.pools[layer] = _paged_attention(
                q, k, v, pool, positions, slots, tables, slopes, scale, window, softcap
            )
            return out
        self.pools[layer] = _write(pool, slots, k, v)
        keys, values, back = _read(self.pools[layer], tables, q, positions)
        self._values[layer] = values, back
        scores = attention_scores(q, keys, back, slopes, scale, softcap)
        return scores.swapaxes(0, 2) if len(tables) < len(q) else scores
