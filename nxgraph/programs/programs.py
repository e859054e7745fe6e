"""Every program of a model, as HLO. Writing them needs a config, but no weights and no device."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Unpack

from nxgraph.backends.protocol import Bucketing, Platform
from nxgraph.graph.dtypes import DType, float32, int32
from nxgraph.graph.node import Spec
from nxgraph.graph.tensor import Tensor, placeholder
from nxgraph.graph.trace import Trace
from nxgraph.hlo import Module, lower
from nxgraph.nn import candidates, sampler
from nxgraph.nn.listed import ListedState
from nxgraph.nn.paged import PagedState
from nxgraph.nn.state import Policy
from nxgraph.ops import indexing
from nxgraph.ops.collectives import replicate
from nxgraph.ops.shapes import pad
from nxgraph.programs.batch import HeadLayout, PoolSizes, StepLayout, resolve_pending
from nxgraph.programs.buckets import Bucket, Buckets, HeadBucket
from nxgraph.programs.edits import UNEDITED, Edited, EditLayout
from nxgraph.programs.limits import SCORED_LENGTHS, LimitOptions, Limits
from nxgraph.programs.pools import Pools
from nxgraph.programs.traced_model import Edit, TracedModel
from nxgraph.programs.tracing import Sizes


class Programs:
    def __init__(
        self,
        model: TracedModel,
        platform: Platform,
        kv_dtype: DType | None = None,
        **limits: Unpack[LimitOptions],
    ) -> None:
        self.model, self.platform, spec = model, platform, model.cache_spec
        self.pools = Pools(spec, platform, model.manifest.dtype if kv_dtype is None else kv_dtype)
        # The most tokens that the model handles in a sequence, or 0 if it states no limit.
        self.context = model.context
        resolve = functools.partial(
            Limits.resolve, token_bytes=self.pools.token_bytes, bucketing=platform.bucketing, **limits
        )
        self.limits = resolve(context=self.context or None, optional_context=spec.optional_context)
        if (longest := model.longest(self.limits.max_length)) < self.limits.max_length:
            self.context, self.limits = longest, resolve(context=longest, optional_context=0)
        lengths = self.limits.buckets
        if spec.has_score_function and platform.bucketing is Bucketing.RAGGED:
            lengths = lengths or SCORED_LENGTHS
        buckets = Buckets.choose(platform, replace(self.limits, buckets=lengths))
        if spec.has_score_function:  # It sees each sequence's keys in order, up to the longest.
            buckets = replace(buckets, mean_lengths=())
        self.buckets = replace(buckets, is_recurrent=spec.is_recurrent)
        self.pool_sizes = self.pools.full_sizes(self.limits, self.buckets.most_tokens)
        steps = [Sizes(bucket.num_tokens, self._num_keys(bucket)) for bucket in self.buckets.all()]
        heads = {*buckets.head_sizes, *(() if self.is_ragged else buckets.step_sizes)}
        model.specialize([*steps, *(Sizes(rows, 0) for rows in heads)])

    @property
    def is_ragged(self) -> bool:
        return not self.buckets.prefill_sizes

    def sizes_for(self, tokens: int) -> PoolSizes:
        """The part of each pool that holds this many tokens."""
        return self.pools.sizes_for(tokens, self.pool_sizes)

    def cache_bytes(self, tokens: int) -> int:
        """The memory that the pages of this many tokens take on all devices together."""
        return self.model.tp * self.pools.total_bytes(self.sizes_for(tokens))

    def tokens_within(self, memory: int) -> int:
        """The most tokens, up to `kv_tokens`, whose pages fit in this many bytes on all devices together."""
        return self.pools.tokens_within(memory // self.model.tp, self.pool_sizes, self.limits.kv_tokens)

    def step_layout(self, bucket: Bucket) -> StepLayout:
        pools, bucketing = self.pools, self.platform.bucketing
        return StepLayout(
            bucket, pools.policies, pools.page_size, bucketing, has_adapters=self.model.has_adapters
        )

    def head_layout(self, bucket: HeadBucket) -> HeadLayout:
        return HeadLayout(bucket, self.model.vocab_size, has_adapters=self.model.head_has_adapters)

    def edit_layout(self, bucket: Bucket | HeadBucket, edited: Edited) -> EditLayout:
        if isinstance(bucket, HeadBucket):
            return EditLayout(self.model.taps, edited, bucket.batch_size, 0)
        return EditLayout(self.model.taps, edited, bucket.num_tokens, self._num_keys(bucket))

    def _edit(self, bucket: Bucket | HeadBucket, edited: Edited) -> tuple[list[Tensor], Edit | None]:
        """The input that a program has last if it edits any tap, and the function that applies it."""
        if not edited:
            return [], None
        table = placeholder((layout := self.edit_layout(bucket, edited)).spec)
        return [table], functools.partial(layout.apply, table)

    def _num_keys(self, bucket: Bucket) -> int:
        return self.step_layout(bucket).table_width * self.pools.page_size

    def _lower(
        self, name: str, inputs: Sequence[Tensor], outputs: Sequence[Tensor], aliases: Mapping[int, int]
    ) -> Module:
        return lower(name, [x.node for x in inputs], [x.node for x in outputs], self.platform.target, aliases)

    def _forward(
        self,
        bucket: Bucket,
        sizes: PoolSizes | None,
        taps: Sequence[str],
        edit: Edit | None,
        previous: Tensor | None = None,
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The inputs and the outputs of `step`, in the current trace."""
        layout, pools = self.step_layout(bucket), self.pools
        integers = placeholder(layout.spec)
        specs, places = pools.arrange(sizes or self.pool_sizes)
        before, inputs = [placeholder(spec) for spec in specs], layout.unpack(integers)
        if previous is not None:
            inputs = inputs._replace(ids=resolve_pending(inputs.ids, previous))
        kind = PagedState if self.is_ragged else ListedState
        state = kind(inputs, before, places, pools.page_size, self._num_keys(bucket))
        hidden, *tapped = self.model.forward(state, taps, edit)
        return [integers, *before], [hidden, *state.written(hidden), *tapped]

    def step(
        self,
        bucket: Bucket,
        sizes: PoolSizes | None = None,
        taps: Sequence[str] = (),
        edited: Edited = UNEDITED,
    ) -> Module:
        """(the step's integers, *pools) -> (hidden states, *pools, *taps)."""
        with Trace(self.model.tp):
            edits, edit = self._edit(bucket, edited)
            inputs, outputs = self._forward(bucket, sizes, taps, edit)
            return self._lower(
                _name(bucket.name, taps, edited), inputs + edits, outputs, _in_place(inputs[1:])
            )

    @property
    def tokens_spec(self) -> Spec:
        """The tokens of a decode program off the CPU kernels. One size lets any bucket follow any other."""
        return Spec((self.buckets.step_sizes[-1],), int32)

    def decode(
        self,
        bucket: Bucket,
        sizes: PoolSizes | None = None,
        *,
        samples: bool = True,
        edited: Edited = UNEDITED,
    ) -> Module:
        """A step and its head as one program, which chooses a token to follow each of the step's tokens.

        On the CPU kernels:
        (the step's integers, *pools, sampling parameters, token mask) -> (tokens, *pools, logits, margins).

        Elsewhere the previous step's tokens are one more input, and hidden states replace the margins. A
        token may be UNDECIDED there, and `head` must then choose it.
        """
        layout = self.head_layout(HeadBucket(bucket.num_tokens, samples))
        with Trace(self.model.tp):
            previous = [] if self.is_ragged else [placeholder(self.tokens_spec)]
            edits, edit = self._edit(bucket, edited)
            inputs, (hidden, *pools) = self._forward(bucket, sizes, (), edit, *previous)
            table, mask = placeholder(layout.params_spec), placeholder(layout.mask_spec)
            is_masked, penalty, params, noise = layout.unpack(table)
            (logits,) = self.model.logits(hidden, layout.adapters(table), (), edit)
            if self.is_ragged:
                tokens, last = sampler.choose_with_margins(replicate(logits), mask, penalty, params, noise)
            else:
                tokens = (
                    candidates.choose(replicate(logits), mask, is_masked, penalty, params, noise)
                    if samples
                    else sampler.choose(logits, mask, penalty)
                )
                tokens, last = pad(tokens, [(0, len(previous[0]) - len(tokens))]), hidden
            name = f"decode_{bucket.name}" if samples else f"greedy_decode_{bucket.name}"
            inputs, outputs = [*inputs, table, mask, *previous, *edits], [tokens, *pools, logits, last]
            return self._lower(_name(name, (), edited), inputs, outputs, _in_place(pools))

    def head(self, bucket: HeadBucket, taps: Sequence[str] = (), edited: Edited = UNEDITED) -> Module:
        """(hidden states, sampling parameters, token mask) -> (tokens, logits, *taps)."""
        model, layout = self.model, self.head_layout(bucket)
        with Trace(model.tp):
            hidden = placeholder(Spec((bucket.batch_size, model.hidden_size), model.hidden_dtype))
            table, mask = placeholder(layout.params_spec), placeholder(layout.mask_spec)
            edits, edit = self._edit(bucket, edited)
            logits, *tapped = model.logits(hidden, layout.adapters(table), taps, edit)
            tokens = sampler.choose(logits, mask, *layout.unpack(table)[1:])
            name = _name(bucket.name, taps, edited)
            return self._lower(name, [hidden, table, mask, *edits], [tokens, logits, *tapped], {})

    def last_norm(self, rows: int) -> Module:
        """(values of the model's `last_tap`, each row's adapter) -> (hidden states)."""
        name = self.model.last_tap
        assert name
        with Trace(self.model.tp):
            x = placeholder(Spec((rows, self.model.taps[name].entries), float32))
            adapters = placeholder(Spec((rows,), int32))
            return self._lower(f"last_norm_{rows}", [x, adapters], [self.model.last_norm(x, adapters)], {})

    def copy_page(self, policy: Policy, sizes: PoolSizes) -> Module:
        """([source, destination], *the policy's pools) -> (the pair, *those pools).

        The pair is returned because jaxlib unwraps a lone output, and then rejects its alias.
        """
        with Trace(self.model.tp):
            pair = placeholder(Spec((2,), int32))
            arranged = self.pools.arrange(sizes)
            pools = [placeholder(arranged.specs[n]) for n in arranged.buffers_of(policy)]
            copied = [
                indexing.scatter_rows(pool, pair[1:], indexing.gather(pool, pair[:1], 0)) for pool in pools
            ]
            return self._lower("copy_page", [pair, *pools], [pair, *copied], _in_place(pools))

    def grow(self, old: Spec, new: Spec) -> Module:
        """(a pool) -> (the same pool with more pages)."""
        with Trace(self.model.tp):
            pool, widths = placeholder(old), [(0, b - a) for a, b in zip(old.shape, new.shape, strict=True)]
            return self._lower("grow", [pool], [pad(pool, widths)], {})

    def for_decoding(self) -> list[Module]:
        """The programs that decode one sequence. Between them they use every matrix."""
        return [self.decode(self.buckets.step(1, 1))]

    def generation_buckets(self) -> dict[str, Bucket | HeadBucket]:
        """The bucket of each program in `for_generation`, by that program's name."""
        buckets = self.buckets
        heads = [buckets.head(rows, samples=each) for rows in buckets.head_sizes for each in (False, True)]
        named: dict[str, Bucket | HeadBucket] = {
            bucket.name if bucket.is_prefill else f"decode_{bucket.name}": bucket for bucket in buckets.all()
        }
        return named | {head.name: head for head in heads}

    def generation_module(self, bucket: Bucket | HeadBucket) -> Module:
        if isinstance(bucket, HeadBucket):
            return self.head(bucket)
        return self.step(bucket) if bucket.is_prefill else self.decode(bucket)

    def for_generation(self) -> dict[Bucket | HeadBucket, Module]:
        """Every program that generating can need, on a platform that compiles ahead of time."""
        return {bucket: self.generation_module(bucket) for bucket in self.generation_buckets().values()}


def _name(plain: str, taps: Sequence[str], edited: Edited) -> str:
    return plain + "_with_taps" * bool(taps) + "_with_edits" * bool(edited)


def _in_place(pools: Sequence[Tensor]) -> dict[int, int]:
    """The aliases of a program whose pools come second among both its inputs and its outputs."""
    return {n + 1: n + 1 for n in range(len(pools))}
