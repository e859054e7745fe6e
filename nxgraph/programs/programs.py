"""Every program of a model, as HLO. Writing them needs a config, but no weights and no device."""

import functools
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from nxgraph.backends.protocol import Platform
from nxgraph.graph.dtypes import float32, int32, uint8
from nxgraph.graph.node import Spec, total_bytes
from nxgraph.graph.tensor import Tensor, placeholder
from nxgraph.graph.trace import Trace
from nxgraph.hlo import Module, lower
from nxgraph.nn.paged import Pages
from nxgraph.ops import indexing
from nxgraph.ops.shapes import pad
from nxgraph.programs import sampler
from nxgraph.programs.buckets import Bucket, Buckets
from nxgraph.programs.limits import Limits
from nxgraph.programs.traced_model import Definition
from nxgraph.programs.tracing import Sizes

Window: TypeAlias = int | None
PoolSizes: TypeAlias = Mapping[Window, int]  # in pages, the scratch page included

# The columns of a head's input. A sampling head's rows go on with their random draws.
PICK, PENALTY, SETTINGS, DRAWS = 0, 1, 2, 6


class Head(NamedTuple):
    """Chooses a token for `rows` of `hidden_rows` hidden states."""

    hidden_rows: int
    rows: int
    samples: bool
    taps: tuple[str, ...] = ()

    @property
    def name(self) -> str:
        name = f"{'sample' if self.samples else 'greedy'}_{self.rows}of{self.hidden_rows}"
        return f"{name}_with_taps" if self.taps else name


class Programs:
    def __init__(self, definition: Definition, platform: Platform, **limits: Any) -> None:
        self.definition, self.platform, self.page_size = definition, platform, platform.page_size
        self.layers = layers = definition.needs.layers
        self.windows: list[Window] = list(dict.fromkeys(layer.window for layer in layers))
        # XLA's CPU backend copies a whole 16-bit pool in order to write one token to it.
        self.cache_dtype = float32 if platform.float32 else definition.manifest.dtype
        self.token_bytes = sum(layer.heads * layer.width for layer in layers) * self.cache_dtype.itemsize
        self.context = context = max(
            getattr(definition.config, "max_position_embeddings", None) or 0, definition.needs.context
        )
        settle = functools.partial(
            Limits.settle, token_bytes=self.token_bytes, ahead_of_time=platform.ahead_of_time, **limits
        )
        self.limits = settle(context=context or None, optional_context=definition.needs.optional_context)
        if (longest := definition.longest(self.limits.max_length)) < self.limits.max_length:
            self.context, self.limits = longest, settle(context=longest, optional_context=0)
        ragged = platform.ragged and not any(layer.custom for layer in layers)
        self.buckets = Buckets.plan(
            platform, ragged, self.limits.max_length, self.limits.max_batch, self.limits.buckets
        )
        self.pool_sizes = {window: 1 + self._pages_needed(window) for window in self.windows}
        steps = [Sizes(b.tokens, self.pages(b.length) * self.page_size) for b in self.buckets.all()]
        definition.specialize([*steps, *(Sizes(rows, 0) for rows in (1, *self.buckets.heads))])

    def pages(self, tokens: int) -> int:
        return -(-tokens // self.page_size)

    def _pages_needed(self, window: Window) -> int:
        pages = self.pages(self.limits.kv_tokens)
        if window is None:
            return pages
        return min(
            pages, self.limits.max_batch * (self.pages(window) + 3) + self.pages(self.buckets.most_tokens)
        )

    def sizes_for(self, tokens: int) -> PoolSizes:
        """The part of each pool that holds this many tokens."""
        return {window: min(size, 1 + self.pages(tokens)) for window, size in self.pool_sizes.items()}

    def cache_bytes(self, tokens: int) -> int:
        """What the pages of this many tokens take on all devices."""
        return self.definition.tp * total_bytes(self.pools(self.sizes_for(tokens)))

    def tokens_within(self, memory: int) -> int:
        """The most tokens, up to `kv_tokens`, whose pages take no more bytes than this on all devices."""
        return max(1, bisect_right(range(1, self.limits.kv_tokens + 1), memory, key=self.cache_bytes))

    def pools(self, sizes: PoolSizes) -> list[Spec]:
        """Each layer's pool, on one device."""
        return [
            Spec((sizes[layer.window], self.page_size, layer.heads, layer.width), self.cache_dtype)
            for layer in self.layers
        ]

    def _lower(
        self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], aliases: Mapping[int, int]
    ) -> Module:
        return lower(name, [x.node for x in inputs], [x.node for x in outputs], self.platform.target, aliases)

    def step(self, bucket: Bucket, sizes: PoolSizes, taps: Sequence[str] = ()) -> Module:
        """(the step's integers, *pools) -> (hidden states, *pools, *taps).

        The integers are the tokens' ids, positions and sequence lengths, then each window's slots and tables.
        """
        name = f"{bucket.name}_with_taps" if taps else bucket.name
        tokens, table = bucket.tokens, bucket.rows * self.pages(bucket.length)
        with Trace(self.definition.tp):
            integers = placeholder(Spec((3 * tokens + len(self.windows) * (tokens + table),), int32))
            pools = [placeholder(spec) for spec in self.pools(sizes)]
            ids, positions, lengths = (integers[n * tokens : (n + 1) * tokens] for n in range(3))
            starts = {window: 3 * tokens + n * (tokens + table) for n, window in enumerate(self.windows)}
            slots = {window: integers[at : at + tokens] for window, at in starts.items()}
            tables = {
                w: integers[at + tokens : at + tokens + table].reshape(bucket.rows, -1)
                for w, at in starts.items()
            }
            pages = Pages(pools, slots, tables, self.pages(bucket.length) * self.page_size)
            hidden, *tapped = self.definition.forward(ids, positions, lengths, pages, taps)
            hidden = pad(hidden, [(0, max(0, self.buckets.hidden_rows - tokens)), (0, 0)])
            aliases = {n + 1: n + 1 for n in range(len(pools))}
            return self._lower(name, [integers, *pools], [hidden, *pages.pools, *tapped], aliases)

    def head(self, head: Head) -> Module:
        """(hidden states, a row of controls for each choice, marks on the vocabulary) -> (tokens, logits)."""
        definition, side = self.definition, sampler.side(self.definition.vocabulary)
        with Trace(definition.tp):
            hidden = placeholder(Spec((head.hidden_rows, definition.hidden_size), definition.hidden_dtype))
            controls = placeholder(Spec((head.rows, DRAWS + 2 * side if head.samples else SETTINGS), float32))
            marks = placeholder(Spec((head.rows, definition.vocabulary), uint8))
            picked = indexing.gather(hidden, controls[:, PICK].astype(int32), 0)
            logits, *tapped = definition.logits(picked, head.taps)
            randomness = (
                (controls[:, SETTINGS:DRAWS], controls[:, DRAWS:].reshape(-1, 2, side))
                if head.samples
                else ()
            )
            tokens = sampler.choose(logits, marks, controls[:, PENALTY], *randomness)
            return self._lower(head.name, [hidden, controls, marks], [tokens, logits, *tapped], {})

    def copy_page(self, window: Window, sizes: PoolSizes) -> Module:
        """([source, destination], *the window's pools) -> (the pair, *those pools).

        The pair comes back because jaxlib unwraps a lone output, and then rejects its alias.
        """
        with Trace(self.definition.tp):
            pair = placeholder(Spec((2,), int32))
            specs = zip(self.pools(sizes), self.layers, strict=True)
            pools = [placeholder(spec) for spec, layer in specs if layer.window == window]
            copied = [
                indexing.scatter_rows(pool, pair[1:], indexing.gather(pool, pair[:1], 0)) for pool in pools
            ]
            aliases = {n + 1: n + 1 for n in range(len(pools))}
            return self._lower("copy_page", [pair, *pools], [pair, *copied], aliases)

    def grow(self, old: Spec, new: Spec) -> Module:
        """A pool -> a larger one."""
        with Trace(self.definition.tp):
            pool = placeholder(old)
            return self._lower(
                "grow", [pool], [pad(pool, [(0, new.shape[0] - old.shape[0]), *[(0, 0)] * 3])], {}
            )

    def for_generation(self) -> dict[Bucket | Head, Module]:
        """All that generating can need, where programs are built ahead of time."""
        buckets = self.buckets
        heads = [
            Head(buckets.hidden_rows, rows, samples) for rows in buckets.heads for samples in (False, True)
        ]
        modules: dict[Bucket | Head, Module] = {
            bucket: self.step(bucket, self.pool_sizes) for bucket in buckets.all()
        }
        return modules | {head: self.head(head) for head in heads}
