"""The cache as a model sees it: an immutable value that each stateful layer passes on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from nxgraph.errors import Error
from nxgraph.graph.dtypes import float32, int32
from nxgraph.graph.node import Node, Spec
from nxgraph.graph.tensor import Operand, Tensor
from nxgraph.graph.trace import current, emit, op
from nxgraph.nn.attention import Score, local_heads, visible_keys
from nxgraph.nn.recurrent.tracing import Layer, trace_previous, trace_scan
from nxgraph.nn.state import CacheSpec, Full, StateSpec, Windowed
from nxgraph.ops.elementwise import where

# A model is traced with these nodes, which know nothing of pages. nn/paged.py expands them for each bucket.
# WRITE stores its operands in a pool. Every read of that pool takes the WRITE node as its first operand.
# RECUR is a whole layer with other state than keys and values, and nn/recurrent/slots.py expands it.
CACHE_OPS = ("write", "attend", "scores", "values", "key_positions", "recur")
WRITE, ATTEND, SCORES, VALUES, KEY_POSITIONS, RECUR = CACHE_OPS


@dataclass(frozen=True, eq=False)
class Cache:
    """The state of every sequence in the step. `positions` holds each token's position in its sequence."""

    positions: Tensor
    sequence_lengths: Tensor
    num_keys: int = 0  # the size that stands for a bucket's number of keys while tracing
    spec: CacheSpec = field(default_factory=CacheSpec)
    reads: tuple[Node, ...] = ()  # one per pool; these are graph outputs, so that no write is dropped

    @op
    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        slopes: Any = None,
        score: Score | None = None,
    ) -> tuple[Tensor, Cache]:
        """Store `k` and `v`, and attend causally. Tensors are [tokens, heads, width].

        Scores are multiplied by `scale` (1/sqrt(width) by default), capped by `softcap`, biased by ALiBi
        `slopes`, changed by `score(scores, head, q_pos, k_pos)`, and masked to the last `window` tokens.
        """
        local = local_heads(q, k, v, scale=scale, window=window, softcap=softcap, slopes=slopes, score=score)
        if not len(q) == len(k) == len(self.positions):
            raise Error(f"q and k must have a row for each token of {self.positions}, but are {q} and {k}")
        shape, policy = (local.k.shape[1], k.shape[2] + v.shape[2]), Windowed(window) if window else Full()
        written = self._write(StateSpec(policy, shape, None), local.k, local.v)
        operands = (written, *(x.node for x in (local.q, local.slopes) if x is not None))
        spec = Spec((*local.q.shape[:2], local.v.shape[2]), local.q.dtype)
        if local.score_function:
            self.spec.has_score_function = True
            scores = emit(
                SCORES, operands, Spec((*spec.shape[:2], 1, self.num_keys), float32), **local.options
            )
            out = emit(
                VALUES,
                (written, self._trace_score(scores, local.score_function, window)),
                spec,
                window=window,
            )
        else:
            out = emit(ATTEND, operands, spec, **local.options)
        return Tensor(out, local.sharding), replace(self, reads=(*self.reads, out))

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
        """Add one of the built-in layers of nn/recurrent/, with its pools."""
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
                "this cache is out of date: write `out, cache = cache.attend(...)` and pass the new one on"
            )

    def _declare(self, *specs: StateSpec) -> range:
        """Declare new pools, and return their numbers."""
        if self.positions.trace is not current():
            raise Error("the cache works only in the body of a model, not in its head or in a composite")
        self.require_latest()
        self.spec.pools += specs
        return range(len(self.reads), len(self.spec.pools))

    def _write(self, spec: StateSpec, *parts: Tensor) -> Node:
        """Declare a new pool, and store these tensors in it side by side along their last axis."""
        operands = tuple(x.node for x in (self.positions, *parts))
        return emit(WRITE, operands, self.positions.node.spec, pool=self._declare(spec)[0])

    def _trace_score(self, scores: Node, score_function: Callable[..., Tensor], window: int | None) -> Node:
        """Trace a score function, which sees [tokens, heads, 1, keys] in every bucket."""
        q_pos = self.positions[:, None, None, None]
        k_pos = Tensor(emit(KEY_POSITIONS, (), Spec((self.num_keys,), int32), window=window))
        taps, earlier = current().taps, len(current().taps)
        changed = score_function(Tensor(scores), q_pos, k_pos)
        for name, x in list(taps.items())[earlier:]:
            if self.num_keys in x.shape:  # A hidden key is whatever its page held before.
                taps[name] = where(visible_keys(q_pos - k_pos, window), x, False)
        return changed.node
