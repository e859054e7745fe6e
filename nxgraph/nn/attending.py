"""Attention, plain and over pages. From the dot onward, scores are float32."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph import devices, indexing
from nxgraph.graph.composite import composite
from nxgraph.graph.contraction import einsum
from nxgraph.graph.dtypes import Array, float32
from nxgraph.graph.elementwise import maximum, promoted, where
from nxgraph.graph.shapes import arange, concatenate
from nxgraph.graph.sharding import Sharding, heads
from nxgraph.graph.tensor import Operand, Tensor, tensor
from nxgraph.graph.trace import call_back, current, op
from nxgraph.nn.activations import checked_cap, floats, soft_cap, softmax

# Finite, as Neuron turns infinities into NaN; and this low, as pythia-70m's scores pass a million.
MASKED = -3e38

Score: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def alibi_slopes(count: int) -> Array:
    """ALiBi's slope for each of `count` heads."""
    power = 2 ** (int(count).bit_length() - 1)
    steps = np.concatenate([np.arange(1, power + 1), np.arange(count - power) + 0.5])
    slopes: Array = (2.0 ** (-8 * steps / power)).astype(float32)
    return slopes


class Heads(NamedTuple):
    """One device's share of an attention layer."""

    q: Tensor
    k: Tensor
    v: Tensor
    sharding: Sharding | None
    options: dict[str, Any]
    custom: Callable[[Tensor, Tensor, Tensor], Tensor] | None


def local_heads(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    slopes: Operand | None = None,
    score: Score | None = None,
) -> Heads:
    q, k, v = promoted(floats(q), k, v)
    if not (q.ndim == k.ndim == v.ndim == 3 and k.shape[:2] == v.shape[:2] and q.shape[2] == k.shape[2]):
        raise Error(f"attention takes q, k and v as [tokens, heads, width], not {q}, {k} and {v}")
    if not q.shape[2]:
        raise Error(f"attention needs queries and keys of some width, not {q} and {k}")
    if window is not None and (not isinstance(window, int | np.integer) or window < 1):
        raise Error(f"an attention window is a positive number of tokens or None, not {window!r}")
    splits, sharding = heads(q.shape[1], k.shape[1]), None
    head = arange(q.shape[1])
    if q.sharding or k.sharding or v.sharding:
        sharding, kv_sharding = (Sharding(1, split.layout(current().tp)) for split in splits)
        if q.sharding not in (None, sharding) or {k.sharding, v.sharding} - {None, kv_sharding}:
            raise Error(
                f"the sharding is ambiguous, as {q} and {k} do not keep each query head with its key-value "
                "head: take both splits from nx.heads(query_heads, kv_heads), or write nx.replicate(x)"
            )
        q, k, v = (
            devices.resharded(q, sharding),
            devices.resharded(k, kv_sharding),
            devices.resharded(v, kv_sharding),
        )
        head = devices.local_indices(sharding.layout)
    if slopes is not None:
        if tensor(slopes).shape != q.shape[1:2]:
            raise Error(f"{q} needs one ALiBi slope a head, not {tensor(slopes)}")
        slopes = indexing.gather(devices.replicate(slopes).astype(float32), head, 0)

    def custom(scores: Tensor, q_pos: Tensor, k_pos: Tensor) -> Tensor:
        assert score
        # Both differ from device to device, and only their types can tell the DSL so.
        scores, index = Tensor(scores.node, sharding), Tensor(head.node, sharding and sharding.at(0))
        changed = tensor(call_back(score, scores, index[:, None, None], q_pos, k_pos))
        if changed.shape != scores.shape:
            raise Error(f"a score function must return the type it was given, {scores}, not {changed}")
        changed = devices.resharded(changed, sharding).local if sharding else devices.replicate(changed)
        return maximum(changed.astype(float32), MASKED / 2)  # no visible key may sink below a hidden one

    scale = 1 / math.sqrt(q.shape[2]) if scale is None else float(scale)
    softcap = None if softcap is None else checked_cap(softcap)
    options = {"slopes": slopes, "scale": scale, "window": window, "softcap": softcap}
    return Heads(q.local, k.local, v.local, sharding, options, custom if score else None)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    slopes: Tensor | None,
    scale: float,
    window: int | None,
    softcap: float | None,
    custom: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
    causal: bool = True,
) -> Tensor:
    """`q` is [tokens, heads, width]; `k` and `v` are [rows, keys, heads, width]. Rows share tokens evenly."""
    (rows, keys, kv_heads, _), (tokens, q_heads, width) = k.shape, q.shape
    queries, group = tokens // rows, q_heads // kv_heads
    q_pos, k_pos = positions.reshape(rows, 1, queries, 1), arange(keys)
    scores = einsum("rqhgd,rkhd->rhgqk", q.reshape(rows, queries, kv_heads, group, width), k, dtype=float32)
    scores = soft_cap(scores.reshape(rows, q_heads, queries, keys) * scale, softcap)
    back = q_pos - k_pos if causal else abs(q_pos - k_pos)
    if slopes is not None:
        scores = scores - slopes[:, None, None] * back
    if custom:
        scores = custom(scores, q_pos, k_pos)
    visible = (back >= 0) & (back < window) if window else back >= 0
    shares = (
        softmax(where(visible, scores, MASKED)).astype(v.dtype).reshape(rows, kv_heads, group, queries, keys)
    )
    v = where(visible.any((1, 2))[..., None, None], v, 0)  # a stale NaN would survive its zero share
    return einsum("rhgqk,rkhd->rqhgd", shares, v).reshape(tokens, q_heads, -1)


@op
def attention(
    q: Operand,
    k: Operand,
    v: Operand,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    slopes: Operand | None = None,
    score: Score | None = None,
) -> Tensor:
    """Attention within one sequence, whose last tokens are the queries. See `Cache.attend` for the options.

    If it is not `causal`, the window and ALiBi reach both ways.
    """
    local = local_heads(q, k, v, scale=scale, window=window, softcap=softcap, slopes=slopes, score=score)
    if causal and len(local.q) > len(local.k):
        raise Error(f"causal attention needs a key for each query, but has {local.q} and {local.k}")
    positions = arange(len(local.k) - len(local.q), len(local.k))
    out = _attend(
        local.q, local.k[None], local.v[None], positions, custom=local.custom, causal=causal, **local.options
    )
    return Tensor(out.node, local.sharding)


def _paged_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    pool: Tensor,
    positions: Tensor,
    slots: Tensor,
    tables: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    """Write each token at its slot of `pool`, [pages, page, heads, K and V], then attend through `tables`.

    `tables` has one row for all the tokens, or one for each.
    """
    entries = concatenate([k, v], -1).astype(pool.dtype)
    if len(slots) == 1:  # XLA makes a slice update of a one-row scatter, and copies the pool for each reader
        slots, entries = concatenate([slots, slots]), concatenate([entries, entries])
    pool = indexing.scatter_rows(pool.reshape(-1, *entries.shape[1:]), slots, entries).reshape(pool.shape)
    seen = indexing.gather(pool, tables, 0).reshape(len(tables), -1, *entries.shape[1:]).astype(q.dtype)
    width = k.shape[-1]
    return _attend(q, seen[..., :width], seen[..., width:], positions, **options), pool


_replaceable_paged_attention = composite(_paged_attention)


def paged_attention(
    local: Heads, pool: Tensor, positions: Tensor, slots: Tensor, tables: Tensor
) -> tuple[Tensor, Tensor]:
    operands = (local.q, local.k, local.v, pool, positions, slots, tables)
    if local.custom:
        out, pool = _paged_attention(*operands, custom=local.custom, **local.options)
    else:
        out, pool = _replaceable_paged_attention(*operands, **local.options)
    return Tensor(out.node, local.sharding), pool
