"""The KV cache as a model sees it: an immutable value that each attention layer passes on."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nxgraph.errors import Error
from nxgraph.graph.dtypes import float32, int32
from nxgraph.graph.node import Node, Spec
from nxgraph.graph.tensor import Tensor
from nxgraph.graph.trace import current, emit, op
from nxgraph.nn.attention import Score, local_heads, visible_keys
from nxgraph.ops.elementwise import where

# A model is traced with these nodes, which know no pages. nn/paged.py expands them for each bucket.
ATTEND, SCORES, VALUES, KEY_POSITIONS = CACHE_OPS = ("attend", "scores", "values", "key_positions")


class Layer(NamedTuple):
    """What one attention layer keeps of each token, on one device."""

    heads: int
    width: int  # of a key and a value together
    window: int | None
    custom: bool


@dataclass
class Needs:
    """What a model asks of the cache. Tracing fills it in."""

    layers: list[Layer] = field(default_factory=list)
    restarts: set[int] = field(default_factory=set)  # lengths past which every key changes
    drifts: set[int] = field(default_factory=set)  # lengths past which new keys depend on the length
    context: int = 0
    optional_context: int = 0


@dataclass(frozen=True, eq=False)
class Cache:
    """`positions` holds each token's place in its own sequence."""

    positions: Tensor
    sequence_lengths: Tensor
    keys: int = 0  # the size that stands for a bucket's number of keys
    needs: Needs = field(default_factory=Needs)
    reads: tuple[Node, ...] = ()  # each layer's result, which keeps its write in the graph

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
        """Remember `k` and `v`, and attend causally. Tensors are [tokens, heads, width].

        Scores are multiplied by `scale` (1/sqrt(width) by default), capped by `softcap`, biased by ALiBi
        `slopes`, changed by `score(scores, head, q_pos, k_pos)`, and masked to the last `window` tokens.
        """
        self.require_latest()
        local = local_heads(q, k, v, scale=scale, window=window, softcap=softcap, slopes=slopes, score=score)
        if not len(q) == len(k) == len(self.positions):
            raise Error(f"q and k must have a row for each token of {self.positions}, but are {q} and {k}")
        self.needs.layers.append(Layer(local.k.shape[1], k.shape[2] + v.shape[2], window, bool(score)))
        operands = tuple(
            x.node for x in (self.positions, local.q, local.k, local.v, local.slopes) if x is not None
        )
        spec = Spec((*local.q.shape[:2], local.v.shape[2]), local.q.dtype)
        attrs = {"layer": len(self.reads), **local.options}
        if local.custom:
            scores = emit(SCORES, operands, Spec((*spec.shape[:2], 1, self.keys), float32), **attrs)
            out = emit(VALUES, (scores, self._changed(scores, local.custom, window)), spec, **attrs)
        else:
            out = emit(ATTEND, operands, spec, **attrs)
        return Tensor(out, local.sharding), replace(self, reads=(*self.reads, out))

    def _changed(self, scores: Node, custom: Callable[..., Tensor], window: int | None) -> Node:
        """Trace a score function. It sees [tokens, heads, 1, keys] in every bucket."""
        q_pos = self.positions[:, None, None, None]
        k_pos = Tensor(emit(KEY_POSITIONS, (), Spec((self.keys,), int32), window=window))
        taps, earlier = current().taps, len(current().taps)
        changed = custom(Tensor(scores), q_pos, k_pos)
        for name, x in list(taps.items())[earlier:]:
            if self.keys in x.shape:  # the hidden keys are whatever their pages held before
                taps[name] = where(visible_keys(q_pos - k_pos, window), x, False)
        return changed.node

    def lengths(self, *, past: int, restart: bool) -> Tensor:
        """The length of each token's sequence, for mathematics that changes once it exceeds `past`.

        With `restart`, a sequence that grows past that length is computed again from its start.
        """
        (self.needs.restarts if restart else self.needs.drifts).add(past)
        return self.sequence_lengths

    def extend_context(self, length: int) -> None:
        """State that the model handles this many tokens, though its config names fewer."""
        self.needs.context = max(self.needs.context, length)

    def allow_context(self, length: int) -> None:
        """State that `max_length` may be this large, though its default stays the config's."""
        self.needs.optional_context = max(self.needs.optional_context, length)

    def require_latest(self) -> None:
        if len(self.reads) != len(self.needs.layers):
            raise Error(
                "this cache is out of date: write `out, cache = cache.attend(...)` and pass the new one on"
            )
