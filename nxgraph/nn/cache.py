"""The cache as a model sees it: an immutable value that each stateful layer passes on."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nxgraph.errors import Error
from nxgraph.graph.dtypes import float32, int32
from nxgraph.graph.node import Node, Spec
from nxgraph.graph.tensor import Operand, Tensor, tensor
from nxgraph.graph.trace import current, emit, op
from nxgraph.nn.attention import LocalHeads, Mask, Score, local_heads
from nxgraph.nn.recurrence.tracing import Layer, trace_previous, trace_scan
from nxgraph.nn.state import CacheSpec, Full, StateSpec, Windowed
from nxgraph.ops.elementwise import where
from nxgraph.ops.shapes import concatenate, pad

# A model is traced with these nodes, which know nothing of pages. A `StepState` expands them for a bucket.
# WRITE stores its operands in a pool. Every read of that pool takes the WRITE node as its first operand.
# RECUR is a whole layer with other state than keys and values, and nn/recurrence/slots.py expands it.
CACHE_OPS = ("write", "attend", "scores", "values", "key_positions", "recur")
WRITE, ATTEND, SCORES, VALUES, KEY_POSITIONS, RECUR = CACHE_OPS


class _Stored(NamedTuple):
    """The keys and values that a layer has written, for later layers to reuse."""

    write: Node
    k: Tensor  # split as the pool is
    v: Tensor | slice
    reach: int | None  # the most tokens that the pool keeps


class AttentionParts(NamedTuple):
    """The arguments of `attention_weights` for one layer."""

    tensors: dict[str, Tensor]
    options: dict[str, Any]


def _values_last(x: Tensor, channels: slice) -> Tensor:
    """Order a latent's channels, or a query's, as a pool needs them: at least one other, then the values."""
    start, stop, _ = channels.indices(width := x.shape[2])
    if stop - start == width:
        return pad(x, [(0, 0), (0, 0), (1, 0)])
    if stop == width:
        return x
    return concatenate([x[..., a:b] for a, b in ((0, start), (stop, width), (start, stop)) if a < b], -1)


@dataclass(frozen=True, eq=False)
class Cache:
    """The state of every sequence in the step. `positions` holds each token's position in its sequence."""

    positions: Tensor
    sequence_lengths: Tensor
    num_keys: int = 0  # the size that stands for a bucket's number of keys while tracing
    spec: CacheSpec = field(default_factory=CacheSpec)
    reads: tuple[Node, ...] = ()  # one per pool; these are graph outputs, so that no write is dropped
    stored: _Stored | None = None  # by the last call of `attend`

    @op
    def attend(
        self,
        q: Tensor,
        k: Tensor | None = None,
        v: Tensor | slice | None = None,
        *,
        reuse: Cache | None = None,
        scale: float | None = None,
        window: int | None = None,
        chunk: int | None = None,
        softcap: float | None = None,
        slopes: Operand | None = None,
        sinks: Operand | None = None,
        score: Score | None = None,
    ) -> tuple[Tensor, Cache]:
        """Store `k` and `v`, and attend causally. Tensors are [tokens, heads, width].

        `v` may be a slice of the channels of `k`, which are then stored only once. In place of both, `reuse`
        takes the cache that an earlier call returned, and attends to what that call stored.

        Scores are multiplied by `scale` (1/sqrt(width) by default), capped by `softcap`, biased by ALiBi
        `slopes`, changed by `score(scores, head, q_pos, k_pos)`, and masked to the last `window` tokens and
        to the token's own `chunk` of positions. `sinks` adds one logit per head to the softmax's sum.
        """
        stored = None if reuse is None else self._reused(reuse, k, v)
        if stored:
            q, k, v = tensor(q).astype(stored.k.dtype), stored.k, stored.v
        if k is None or v is None:
            raise Error("cache.attend needs k and v, or reuse= with the cache that an earlier call returned")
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
        if not len(q) == len(k) == len(self.positions):
            raise Error(f"q and k must have a row for each token of {self.positions}, but are {q} and {k}")
        current().attention.append(_attention_parts(local))
        if isinstance(v, slice):
            local = local._replace(q=_values_last(local.q, v))
        if stored:
            _require_readable(stored, local, q)
            return Tensor(self._read_kv(stored.write, local), local.sharding), replace(self, stored=stored)
        stored = self._write_kv(local, v)
        out = self._read_kv(stored.write, local)
        return Tensor(out, local.sharding), replace(self, reads=(*self.reads, out), stored=stored)

    @op
    def previous(self, x: Operand, count: int) -> tuple[Tensor, Cache]:
        """Store `x`, which is [tokens, ...], and return its values at the `count` tokens before each token.

        The result is [tokens, count, ...], oldest first, with zeros before the start of a sequence.
        """
        return self.recur(trace_previous(self.positions, x, count))

    @op
    def scan(self, step: Callable[..., Any], initial: Any, *inputs: Operand) -> tuple[Tensor, Cache]:
        """Run the recurrence `out, state = step(state, *inputs)` along each sequence, from `initial`.

        `step` is written for one token. The `inputs` and the result have a row for each token. The state is
        a tensor or a tuple of tensors.
        """
        return self.recur(trace_scan(self.positions, step, initial, inputs))

    def recur(self, layer: Layer) -> tuple[Tensor, Cache]:
        """Add one of the built-in layers of nn/recurrent.py, with its pools."""
        pools = self._declare(*layer.states)
        attrs = {"kind": layer.kind, "pools": pools, "num_inputs": len(layer.inputs)}
        out = emit(RECUR, (self.positions.node, *layer.inputs, *layer.fixed), layer.out, **attrs)
        return Tensor(out, layer.sharding), replace(self, reads=(*self.reads, *[out] * len(pools)))

    def lengths(self, *, past: int, recompute: bool) -> Tensor:
        """Return the length of each token's sequence, for arithmetic that changes once that exceeds `past`.

        With `recompute`, a sequence that grows past that length is computed again from its start.
        """
        (self.spec.rope.recompute if recompute else self.spec.rope.rescale).add(past)
        return self.sequence_lengths

    def extend_context(self, length: int) -> None:
        """Declare that the model handles sequences of this length, though its config gives a shorter one."""
        self.spec.context = max(self.spec.context, length)

    def allow_context(self, length: int) -> None:
        """Declare that `max_length` may be this large, though its default stays the config's."""
        self.spec.optional_context = max(self.spec.optional_context, length)

    def require_latest(self) -> None:
        if len(self.reads) != len(self.spec.pools):
            raise Error(
                "this cache is out of date: write `out, cache = cache.attend(...)` or the like, pass the "
                "new one on, and use none in the step of cache.scan"
            )

    def _require_body(self) -> None:
        if self.positions.trace is not current():
            raise Error("the cache works only in the body of a model, not in its head or in a composite")
        self.require_latest()

    def _declare(self, *specs: StateSpec) -> range:
        """Declare new pools, and return their numbers."""
        self._require_body()
        self.spec.pools += specs
        return range(len(self.reads), len(self.spec.pools))

    def _write(self, spec: StateSpec, *parts: Tensor) -> Node:
        """Declare a new pool, and store these tensors in it side by side along their last axis."""
        operands = tuple(x.node for x in (self.positions, *parts))
        return emit(WRITE, operands, self.positions.node.spec, pool=self._declare(spec)[0])

    def _reused(self, earlier: object, k: object, v: object) -> _Stored:
        if k is not None or v is not None:
            raise Error("cache.attend takes either k and v or reuse=, not both")
        if not isinstance(earlier, Cache) or not earlier.stored or earlier.spec is not self.spec:
            raise Error("reuse= takes the cache that an earlier call of cache.attend returned")
        self._require_body()
        return earlier.stored

    def _write_kv(self, local: LocalHeads, v: Tensor | slice) -> _Stored:
        parts = [_values_last(local.k, v)] if isinstance(v, slice) else [local.k, local.v]
        reach, shape = local.mask.reach, (local.k.shape[1], sum(x.shape[2] for x in parts))
        policy = Windowed(reach) if reach else Full()
        write = self._write(StateSpec(policy, shape, None, local.v.shape[2]), *parts)
        v = v if isinstance(v, slice) else Tensor(local.v.node, local.kv_sharding)
        return _Stored(write, Tensor(local.k.node, local.kv_sharding), v, reach)

    def _read_kv(self, write: Node, local: LocalHeads) -> Node:
        """Attend to the pool of `write`."""

        def read(op: str, spec: Spec, attrs: dict[str, object], **operands: Tensor | None) -> Node:
            given = {name: x.node for name, x in operands.items() if x is not None}
            attrs = attrs | {"names": tuple(given), "value_width": local.v.shape[2]}
            return emit(op, (write, *given.values()), spec, **attrs)

        spec = Spec((*local.q.shape[:2], local.v.shape[2]), local.q.dtype)
        if not local.score_function:
            return read(ATTEND, spec, local.options, q=local.q, slopes=local.slopes, sinks=local.sinks)
        self.spec.has_score_function = True
        scores_spec = Spec((*spec.shape[:2], 1, self.num_keys), float32)
        scores = read(SCORES, scores_spec, local.options, q=local.q, slopes=local.slopes)
        changed = self._trace_score(scores, local.score_function, local.mask)
        visible = self._zero_hidden(Tensor(changed.node, local.sharding), local.mask)
        current().attention[-1].tensors["scores"] = visible
        return read(VALUES, spec, {"mask": local.mask}, scores=changed, sinks=local.sinks)

    def _trace_score(self, scores: Node, score_function: Callable[..., Tensor], mask: Mask) -> Tensor:
        """Trace a score function, which sees [tokens, heads, 1, keys] in every bucket."""
        taps, earlier = current().taps, len(current().taps)
        changed = score_function(Tensor(scores), *self._positions(mask))
        for name, x in list(taps.items())[earlier:]:
            if self.num_keys in x.shape:
                taps[name] = self._zero_hidden(x, mask)
        return changed

    def _positions(self, mask: Mask) -> tuple[Tensor, Tensor]:
        """The positions of the queries and of the keys, as a score function gets them."""
        k_pos = Tensor(emit(KEY_POSITIONS, (), Spec((self.num_keys,), int32), mask=mask))
        return self.positions[:, None, None, None], k_pos

    def _zero_hidden(self, scores: Tensor, mask: Mask) -> Tensor:
        """A hidden key is whatever its page held before, so its score must not be shown."""
        q_pos, k_pos = self._positions(mask)
        return where(mask.visible(q_pos, k_pos, q_pos - k_pos), scores, False)


def _attention_parts(local: LocalHeads) -> AttentionParts:
    by_head = local.sharding and local.sharding.at(0)
    parts = {"sinks": (local.sinks, by_head)}
    if not local.score_function:
        parts |= {"q": (local.q, local.sharding), "k": (local.k, local.kv_sharding)}
        parts["slopes"] = local.slopes, by_head
    tensors = {name: Tensor(x.node, sharding) for name, (x, sharding) in parts.items() if x is not None}
    return AttentionParts(tensors, local.options)


def _require_readable(stored: _Stored, local: LocalHeads, q: Tensor) -> None:
    """Raise an error unless an earlier layer's pool has all that these queries need, on their device."""
    if local.kv_sharding != stored.k.sharding:
        raise Error(f"{q} is not split as the queries of the layer that stored {stored.k} were")
    if stored.reach and (local.mask.reach or math.inf) > stored.reach:
        raise Error(
            f"the reused layer keeps only its last {stored.reach} tokens: give this one a window or a chunk "
            "of at most that size"
        )
