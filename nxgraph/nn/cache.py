"""The KV cache as a model sees it: an immutable value that each attention layer passes on."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from nxgraph.errors import Error
from nxgraph.graph.tensor import Tensor
from nxgraph.graph.trace import op
from nxgraph.nn.attending import Score, attention, local_heads, paged_attention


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


class Pages(NamedTuple):
    """A step's view of the paged cache: a pool for each layer; slots and tables for each window size."""

    pools: Sequence[Tensor]
    slots: Mapping[int | None, Tensor]
    tables: Mapping[int | None, Tensor]


@dataclass(frozen=True, eq=False)
class Cache:
    """`positions` holds each token's place in its own sequence. Without pages, there is one sequence."""

    positions: Tensor
    sequence_lengths: Tensor
    pages: Pages | None = None
    needs: Needs = field(default_factory=Needs)
    layer: int = 0
    written: tuple[Tensor, ...] = ()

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
        options: dict[str, Any] = dict(
            scale=scale, window=window, softcap=softcap, slopes=slopes, score=score
        )
        local = local_heads(q, k, v, **options)
        if not len(q) == len(k) == len(self.positions):
            raise Error(f"the step has {len(self.positions)} tokens, but q and k are {q} and {k}")
        self.needs.layers.append(Layer(local.k.shape[1], k.shape[2] + v.shape[2], window, bool(score)))
        if not self.pages:
            return attention(q, k, v, **options), replace(self, layer=self.layer + 1)
        pools, slots, tables = self.pages
        out, pool = paged_attention(local, pools[self.layer], self.positions, slots[window], tables[window])
        return out, replace(self, layer=self.layer + 1, written=(*self.written, pool))

    def lengths(self, *, past: int, restart: bool) -> Tensor:
        """The length of each token's sequence, for mathematics that changes once it exceeds `past`.

        With `restart`, a sequence that grows past that length is computed again from its start.
        """
        (self.needs.restarts if restart else self.needs.drifts).add(past)
        return self.sequence_lengths

    def extend_context(self, length: int) -> None:
        """State that the model handles this many tokens, though its config names fewer."""
        self.needs.context = max(self.needs.context, length)

    def require_latest(self) -> None:
        if self.layer != len(self.needs.layers):
            raise Error(
                "this cache is out of date: write `out, cache = cache.attend(...)` and pass the new one on"
            )
