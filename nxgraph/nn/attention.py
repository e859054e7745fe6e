"""The arithmetic of attention. Scores are float32, whatever the type of the queries and keys."""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph.composite import composite
from nxgraph.graph.dtypes import Array, float32
from nxgraph.graph.sharding import Sharding, heads
from nxgraph.graph.tensor import Operand, Tensor, tensor
from nxgraph.graph.trace import call_back, current, op
from nxgraph.nn.activations import checked_cap, floats, soft_cap, softmax
from nxgraph.ops import collectives
from nxgraph.ops.contraction import einsum
from nxgraph.ops.elementwise import exp, maximum, promoted, where
from nxgraph.ops.shapes import arange

# A masked score is finite because Neuron turns infinities into NaN. It is this low because pythia-70m's
# scores pass a million.
MASKED = -3e38

Score: TypeAlias = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def alibi_slopes(count: int) -> Array:
    """ALiBi's slope for each of `count` heads."""
    power = 2 ** (int(count).bit_length() - 1)
    steps = np.concatenate([np.arange(1, power + 1), np.arange(count - power) + 0.5])
    slopes: Array = (2.0 ** (-8 * steps / power)).astype(float32)
    return slopes


class Mask(NamedTuple):
    """A query sees the keys in its `window`, itself included, that lie in its own `chunk` of positions."""

    window: int | None = None
    chunk: int | None = None

    @property
    def reach(self) -> int | None:
        """The most keys that a causal query sees, or None if there is no limit."""
        return min(filter(None, self), default=None)

    def visible(self, q_pos: Tensor, k_pos: Tensor, distances: Tensor) -> Tensor:
        """A key at a negative distance lies in the future."""
        seen = (distances >= 0) & (distances < self.window) if self.window else distances >= 0
        return seen & (q_pos // self.chunk == k_pos // self.chunk) if self.chunk else seen


class LocalHeads(NamedTuple):
    """One device's share of an attention layer."""

    q: Tensor
    k: Tensor
    v: Tensor
    slopes: Tensor | None
    sinks: Tensor | None
    sharding: Sharding | None
    kv_sharding: Sharding | None
    options: dict[str, Any]
    score_function: Callable[[Tensor, Tensor, Tensor], Tensor] | None

    @property
    def mask(self) -> Mask:
        mask: Mask = self.options["mask"]
        return mask


def _length(name: str, tokens: int | None) -> int | None:
    if tokens is not None and (not isinstance(tokens, int | np.integer) or tokens < 1):
        raise Error(f"an attention {name} is a positive number of tokens or None, not {tokens!r}")
    return None if tokens is None else int(tokens)


def _channels(k: Tensor, channels: slice) -> Tensor:
    """The values that are a slice of the keys."""
    width, bounds = k.shape[-1] if k.ndim else 0, (channels.start, channels.stop)
    fits = all(n is None or (isinstance(n, int | np.integer) and abs(int(n)) <= width) for n in bounds)
    if not fits or channels.step not in (None, 1) or not range(width)[channels]:
        raise Error(f"v must be a tensor or a slice of neighbouring channels of {k}, not {channels}")
    return k[..., channels]


def _split(x: Tensor, sharding: Sharding) -> Tensor:
    """Every device has a copy of a lone head, so that needs no operation."""
    return Tensor(x.node, sharding) if x.shape[1] == 1 else collectives.resharded(x, sharding)


def _per_head(name: str, values: Operand | None, q: Tensor) -> Tensor | None:
    """The float32 values of this device's heads of `q`."""
    if values is None:
        return None
    if (x := tensor(values)).shape != q.shape[1:2]:
        raise Error(f"{q} needs one {name} per head, not {x}")
    return collectives.resharded(x, q.sharding and q.sharding.at(0)).local.astype(float32)


def local_heads(
    q: Operand,
    k: Operand,
    v: Operand | slice,
    *,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    slopes: Operand | None = None,
    sinks: Operand | None = None,
    score: Score | None = None,
) -> LocalHeads:
    """Check attention's arguments, and take the heads that each device computes."""
    q, k, v = promoted(floats(q), k, _channels(tensor(k), v) if isinstance(v, slice) else v)
    if not (q.ndim == k.ndim == v.ndim == 3 and k.shape[:2] == v.shape[:2] and q.shape[2] == k.shape[2]):
        raise Error(f"attention takes q, k and v as [tokens, heads, width], not {q}, {k} and {v}")
    if not q.shape[2]:
        raise Error(f"attention needs queries and keys of some width, not {q} and {k}")
    mask = Mask(_length("window", window), _length("chunk", chunk))
    splits, sharding = heads(q.shape[1], k.shape[1]), None
    head = arange(q.shape[1])
    if q.sharding or k.sharding or v.sharding:
        sharding, kv_sharding = (Sharding(1, split.partition(current().tp)) for split in splits)
        if q.sharding not in (None, sharding) or {k.sharding, v.sharding} - {None, kv_sharding}:
            raise Error(
                f"the sharding is ambiguous, as {q} and {k} do not keep each query head with its key-value "
                "head: take both splits from nx.heads(query_heads, kv_heads), or write nx.replicate(x)"
            )
        q, k, v = _split(q, sharding), _split(k, kv_sharding), _split(v, kv_sharding)
        head = collectives.local_indices(sharding.partition)
    per_head = _per_head("ALiBi slope", slopes, q), _per_head("sink", sinks, q)

    def score_function(scores: Tensor, q_pos: Tensor, k_pos: Tensor) -> Tensor:
        assert score
        # The scores and the head numbers differ between devices, so the score function sees them as split.
        scores, index = Tensor(scores.node, sharding), Tensor(head.node, sharding and sharding.at(0))
        changed = tensor(call_back(score, scores, index[:, None, None], q_pos, k_pos))
        if changed.shape != scores.shape:
            raise Error(f"a score function must return the type it was given, {scores}, not {changed}")
        changed = collectives.resharded(changed, sharding).local
        return maximum(changed.astype(float32), MASKED / 2)  # A visible key must outscore a masked one.

    scale = 1 / math.sqrt(q.shape[2]) if scale is None else float(scale)
    softcap = None if softcap is None else checked_cap(softcap)
    options = {"scale": scale, "mask": mask, "softcap": softcap}
    function = score_function if score else None
    return LocalHeads(q.local, k.local, v.local, *per_head, sharding, k.sharding, options, function)


def attention_scores(
    q: Tensor, k: Tensor, distances: Tensor, slopes: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    """The scores, [sequences, heads, queries, keys]. `distances` is each query's position minus each key's.

    `q` is [tokens, heads, width] and `k` is [sequences, keys, heads, width]. Sequences share tokens evenly.
    """
    (sequences, keys, kv_heads, _), (tokens, q_heads, width) = k.shape, q.shape
    queries, group = tokens // sequences, q_heads // kv_heads
    scores = einsum(
        "rqhgd,rkhd->rhgqk", q.reshape(sequences, queries, kv_heads, group, width), k, dtype=float32
    )
    return biased_scores(scores.reshape(sequences, q_heads, queries, keys), distances, slopes, scale, softcap)


def biased_scores(
    products: Tensor, distances: Tensor, slopes: Tensor | None, scale: float, softcap: float | None
) -> Tensor:
    """The scores, from the products of queries and keys, which are [..., heads, queries, keys]."""
    scores = soft_cap(products * scale, softcap)
    return scores if slopes is None else scores - slopes[:, None, None] * distances


def _softmax_with_sinks(scores: Tensor, sinks: Tensor) -> Tensor:
    """A head's sink is one more score in the softmax's sum."""
    sinks = sinks[:, None, None]
    top = maximum(scores.max(-1, keepdims=True), sinks)
    weights = exp(scores - top)
    return weights / (weights.sum(-1, keepdims=True) + exp(sinks - top))


def _softmax_of_visible(scores: Tensor, visible: Tensor | None, sinks: Tensor | None) -> Tensor:
    scores = scores if visible is None else where(visible, scores, MASKED)
    return softmax(scores) if sinks is None else _softmax_with_sinks(scores, sinks)


@op
def attention_weights(
    parts: Mapping[str, Operand], scale: float, mask: Mask, softcap: float | None
) -> Tensor:
    """One whole sequence's [heads, queries, keys]. `parts` has `q` and `k` or `scores`, and any others."""
    q, k, scores, slopes, sinks = (
        tensor(parts[name]) if name in parts else None for name in ("q", "k", "scores", "slopes", "sinks")
    )
    k_pos = arange(len(k) if k is not None else tensor(parts["scores"]).shape[-1])
    distances = (q_pos := k_pos.reshape(1, 1, -1, 1)) - k_pos
    if q is not None and k is not None:
        scores = attention_scores(q, k[None], distances, slopes, scale, softcap)
    assert scores is not None
    return _softmax_of_visible(scores, mask.visible(q_pos, k_pos, distances), sinks)[0]


def weighted_values(scores: Tensor, v: Tensor, visible: Tensor | None, sinks: Tensor | None) -> Tensor:
    """The softmax of the visible scores, applied to `v`, which is [sequences, keys, heads, width]."""
    (sequences, q_heads, queries, keys), kv_heads = scores.shape, v.shape[2]
    weights = _softmax_of_visible(scores, visible, sinks)
    if visible is not None:
        v = where(visible.any((1, 2))[..., None, None], v, 0)  # 0 times a stale NaN would be NaN
    probabilities = weights.astype(v.dtype).reshape(sequences, kv_heads, q_heads // kv_heads, queries, keys)
    return einsum("rhgqk,rkhd->rqhgd", probabilities, v).reshape(sequences * queries, q_heads, -1)


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    slopes: Tensor | None,
    sinks: Tensor | None,
    causal: bool,
    scale: float,
    mask: Mask,
    softcap: float | None,
    score_function: Callable[[Tensor, Tensor, Tensor], Tensor] | None = None,
) -> Tensor:
    q_pos, k_pos = arange(len(k) - len(q), len(k)).reshape(1, 1, -1, 1), arange(len(k))
    distances = q_pos - k_pos if causal else abs(q_pos - k_pos)
    scores = attention_scores(q, k[None], distances, slopes, scale, softcap)
    if score_function:
        scores = score_function(scores, q_pos, k_pos)
    visible = mask.visible(q_pos, k_pos, distances) if causal or mask.reach else None
    return weighted_values(scores, v[None], visible, sinks)


@composite
def attention_op(
    q: Tensor, k: Tensor, v: Tensor, slopes: Tensor | None, sinks: Tensor | None, **options: Any
) -> Tensor:
    return _attend(q, k, v, slopes, sinks, **options)


@op
def attention(
    q: Operand,
    k: Operand,
    v: Operand | slice,
    *,
    causal: bool = True,
    scale: float | None = None,
    window: int | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    slopes: Operand | None = None,
    sinks: Operand | None = None,
    score: Score | None = None,
) -> Tensor:
    """Attention within one sequence, whose last tokens are the queries. See `Cache.attend` for the options.

    If it is not `causal`, the window, the chunk and ALiBi reach both ways.
    """
    local = local_heads(
        q,
        k,
        v,
        scale=scale,
        window=window,
        chunk=chunk,
        softcap=softcap,
        slopes=slopes,
        sinks=sinks,
        score=score,
    )
    if causal and len(local.q) > len(local.k):
        raise Error(f"causal attention needs a key for each query, but has {local.q} and {local.k}")
    operands = (local.q, local.k, local.v, local.slopes, local.sinks)
    options: dict[str, Any] = local.options | {"causal": bool(causal)}
    if local.score_function:
        out = _attend(*operands, score_function=local.score_function, **options)
    else:
        out = attention_op(*operands, **options)
    return Tensor(out.node, local.sharding)
