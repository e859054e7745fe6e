"""A model as the graph that its function gave at load. The function itself never runs after that."""

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from typing import TypeAlias

from nxgraph.errors import Error
from nxgraph.graph import resizing
from nxgraph.graph.node import Node, ordered
from nxgraph.graph.recipes import weights_of
from nxgraph.graph.taps import PARTIAL, REST, TAP
from nxgraph.graph.tensor import Tensor
from nxgraph.graph.trace import Trace, current
from nxgraph.graph.weights import Manifest
from nxgraph.nn.cache import CACHE_OPS
from nxgraph.nn.step_state import StepState
from nxgraph.ops import collectives
from nxgraph.ops.elementwise import where
from nxgraph.ops.shapes import zeros_like
from nxgraph.programs import mixing
from nxgraph.programs.lookups import Table
from nxgraph.programs.taps import Tap
from nxgraph.programs.tracing import LOGITS, Graph, Sizes, Traced, trace_model
from nxgraph.registry import Architecture, Config

# These primes are above the largest step. The spare ones serve a model that has a multiple of the first.
_SIZES, _PROOF, _SPARE = Sizes(1031, 1039), Sizes(1033, 1049), Sizes(1051, 1061)
_SMALL = (Sizes(13, 1039), Sizes(17, 1039))

# A function of a tap's mark and its operand, which returns what the graph uses in the mark's place.
Edit: TypeAlias = Callable[[Node, Tensor], Tensor]


def _resizer(old: Sizes, new: Sizes) -> resizing.Resizer:
    return resizing.Resizer(dict(zip(old, new, strict=True)))


def _after(tap: str | None, outputs: Sequence[Node]) -> list[Node]:
    """The nodes that `outputs` need, other than through this tap."""
    return ordered(outputs, lambda node: node.op == TAP and node.attrs["name"] == tap)


def _opcodes(nodes: Iterable[Node]) -> Counter[str]:
    """How often each operation occurs, within composites too."""
    parts = (_opcodes(ordered(node.body.outputs)) if node.body else Counter([node.op]) for node in nodes)
    return sum(parts, Counter())


class TracedModel:
    """Each bucket's graph is the one traced graph, resized.

    A second trace with other sizes shows whether that is right. It is not for a function that loops over its
    tokens in Python or makes numpy arrays of their number, and `specialize` then traces each bucket at load.
    """

    def __init__(self, function: Architecture, config: Config, manifest: Manifest, tp: int) -> None:
        self.function, self.config, self.manifest, self.tp = function, config, manifest, tp
        if getattr(config, "is_causal", None) is False:
            raise Error("is_causal=false is not supported: nxgraph runs causal models")
        self._trace = functools.partial(trace_model, function, config, manifest)
        traced = self._trace(tp, _SIZES)
        self._traced, self._specialized = traced, dict[Sizes, Traced]()
        self.weights = weights_of(traced.outputs)
        self.cache_spec, self.logits_sharding = traced.cache_spec, traced.logits_sharding
        # The most tokens per sequence that the config or the function states, or 0 if neither does.
        self.context = max(getattr(config, "max_position_embeddings", None) or 0, self.cache_spec.context)
        (_, self.hidden_size), self.hidden_dtype = traced.body.result.spec
        sharding = traced.logits_sharding
        self.vocab_size = sharding.partition.size if sharding else traced.head.result.shape[1]
        self.has_adapters = bool(manifest.adapter_names)
        self.head_has_adapters = self.has_adapters and traced.head.inputs[1] in ordered(traced.head.outputs)
        self._resizable, counters = self._compare(traced, tp)
        try:
            self.taps = self._separate(traced, counters)
        except Error:
            # The check cannot follow tokens that are split over devices, and takes any multiple of the prime
            # for an axis of tokens. So a trace for one device, with other primes, decides.
            traced = self._trace(1, _SPARE)
            self.taps = self._separate(traced, self._compare(traced, 1)[1])
        self.attention = traced.attention
        hidden = {LOGITS, *(name for layer in self.attention for name in layer.taps.values())}
        self.tap_names = [name for name in self.taps if name not in hidden]  # those that the function named
        if not self._resizable:
            self._check_small_steps()
        self._tables = [Table(lookup, *traced.body.inputs[:3]) for lookup in traced.lookups]
        for table in self._tables:
            table.require_ids(self.vocab_size)

    def _compare(self, traced: Traced, tp: int) -> tuple[bool, set[Node]]:
        """Whether the graph can be resized, and which of its constants depend on the sizes."""
        second = self._trace(tp, _PROOF)
        if second.cache_spec.pools != traced.cache_spec.pools:
            raise Error("the shape of a layer's state must not depend on the number of tokens in the step")
        proof = second.outputs
        with Trace(tp):
            resized = _resizer(traced.sizes, _PROOF).graph(traced.outputs)
        counters = resizing.varying_constants(traced.outputs, proof)
        if resizing.equal(resized, proof):
            return True, counters
        if not resizing.equal(traced.outputs, self._trace(tp, traced.sizes).outputs):
            # The function differs from run to run, as with random constants. Its first run counts.
            if not resizing.equal(resized, proof, values=False):
                raise Error("the model function must be pure, but it gives another graph each time it runs")
            return True, set()
        return False, counters

    def _separate(self, traced: Traced, counters: set[Node]) -> dict[str, Tap]:
        """Refuse a graph that mixes tokens, and find where each tap has its tokens."""
        tokens = mixing.Separation(traced.outputs, traced.sizes.tokens, counters, mixing.TOKENS)
        results = [traced.body.result, traced.head.result]
        for node in results:
            tokens.require_in_order(node)
        if traced.cache_spec.has_score_function:
            keys = mixing.Separation(traced.outputs, traced.sizes.keys, counters, mixing.KEYS)
            for node in traced.outputs:
                keys.require_in_order(node)
        return {
            name: Tap(node.shape, traced.sizes, tokens.layout(node), in_head=graph is traced.head)
            for graph in (traced.body, traced.head)
            for name, node in graph.taps.items()
        }

    def _check_small_steps(self) -> None:
        """Each bucket will have a trace of its own, and a function may do other things with few tokens."""
        first, second = (self._trace(1, sizes) for sizes in _SMALL)
        try:
            self._separate(first, resizing.varying_constants(first.outputs, second.outputs))
        except Error:  # A width may be a multiple of one small prime, but hardly of both.
            self._separate(second, resizing.varying_constants(second.outputs, first.outputs))

    def longest(self, length: int) -> int:
        """The most tokens, up to `length`, that the model's position tables allow a sequence."""
        for table in self._tables:
            length = table.longest(length, self.vocab_size)
        return length

    def _key(self, sizes: Sizes) -> Sizes:
        has_keys = self.cache_spec.has_score_function
        return sizes if has_keys and sizes.keys else sizes._replace(keys=self._traced.sizes.keys)

    def specialize(self, buckets: Iterable[Sizes]) -> None:
        """Trace a function whose graph cannot be resized for each of these sizes."""
        for sizes in () if self._resizable else {self._key(sizes) for sizes in buckets}:
            self._specialized[sizes] = traced = self._trace(self.tp, sizes)
            if (traced.cache_spec, list(traced.body.taps)) != (self.cache_spec, list(self._traced.body.taps)):
                raise Error("the model's attention layers and taps must not depend on the number of tokens")

    def _instantiate(
        self,
        sizes: Sizes,
        inputs: Sequence[Tensor | None],
        taps: Sequence[str],
        edit: Edit | None,
        state: StepState | None = None,
        *,
        in_head: bool = False,
    ) -> list[Node]:
        """The result and the taps of the body or the head, in the current trace."""
        traced = self._traced if self._resizable else self._specialized[self._key(sizes)]
        graph: Graph = traced.head if in_head else traced.body
        given = {old: new.node for old, new in zip(graph.inputs, inputs, strict=False) if new is not None}
        trace = current()

        def expand(node: Node, operands: tuple[Node, ...]) -> Node | None:
            trace.location = node.location
            if state and node.op in CACHE_OPS:
                return state.expand(node, [Tensor(operand) for operand in operands]).node
            if node.op == TAP:
                return edit(node, Tensor(operands[0])).node if edit else operands[0]
            return given.get(node)

        resizer = _resizer(traced.sizes, sizes) if self._resizable else resizing.Resizer({})
        nodes = resizer.graph([graph.result, *(graph.taps[name] for name in taps), *graph.reads], expand)
        trace.location = None
        return nodes[: 1 + len(taps)]

    def split_taps(self, names: Sequence[str]) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """Those of these taps that are in the body, and those in the head."""
        in_head = tuple(name for name in names if self.taps[name].in_head)
        return tuple(name for name in names if name not in in_head), in_head

    def forward(self, state: StepState, taps: Sequence[str] = (), edit: Edit | None = None) -> list[Tensor]:
        """Return the hidden states, then the taps."""
        inputs = [*state.inputs[:3], state.inputs.adapters]
        nodes = self._instantiate(Sizes(len(state.inputs.ids), state.num_keys), inputs, taps, edit, state)
        return [Tensor(node) for node in nodes]

    def logits(
        self, hidden: Tensor, adapters: Tensor | None, taps: Sequence[str] = (), edit: Edit | None = None
    ) -> list[Tensor]:
        """The logits, then the taps."""
        logits, *tapped = self._instantiate(
            Sizes(len(hidden), 0), [hidden, adapters], taps, edit, in_head=True
        )
        return [Tensor(logits, self.logits_sharding), *map(Tensor, tapped)]

    def last_norm(self, x: Tensor, adapters: Tensor) -> Tensor:
        """The hidden states that follow from `x` in the place of `last_tap`."""

        def edit(mark: Node, old: Tensor) -> Tensor:
            if mark.attrs["name"] != self.last_tap:
                return old
            own = collectives.resharded(x, mark.attrs["sharding"]).local.astype(old.dtype)
            if mark.attrs["term"] == REST:
                return zeros_like(own)
            return where(collectives.rank() == 0, own, 0) if mark.attrs["term"] == PARTIAL else own

        return Tensor(self._instantiate(Sizes(len(x), 0), [None, None, None, adapters], (), edit)[0])

    @functools.cached_property
    def editable(self) -> set[str]:
        """The taps that a request can steer and patch."""
        body, head = self._traced.body, self._traced.head
        marks = (node for node in ordered([body.result, *body.reads, head.result]) if node.op == TAP)
        return {mark.attrs["name"] for mark in marks if self.taps[mark.attrs["name"]].layout}

    def _reached(self, outputs: Sequence[Node], stop: str | None = None) -> set[Node]:
        """The step's inputs and cache operations that `outputs` need, other than through the tap `stop`."""
        nodes = _after(stop, outputs)
        return {node for node in nodes if node in self._traced.body.inputs[:3] or node.op in CACHE_OPS}

    def _matrices(self) -> list[str]:
        """The body's editable taps that are [tokens, width]."""
        taps = {name: self.taps[name] for name in self._traced.body.taps if name in self.editable}
        return [name for name, tap in taps.items() if tap.shape[:-1] == (tap.sizes.tokens,)]

    @functools.cached_property
    def embedding_tap(self) -> str | None:
        """The first tap, if it follows from the ids alone, and nothing else reads them."""
        body = self._traced.body
        for name in self._matrices()[:1]:
            ids, results = body.inputs[0], [body.result, *body.reads]
            if self._reached([body.taps[name]]) == {ids} and ids not in self._reached(results, name):
                return name
        return None

    @functools.cached_property
    def last_tap(self) -> str | None:
        """The tap that the last norm reads. In a model that ends with no norm, it is the last tap."""
        result = [self._traced.body.result]
        if not (names := [name for name in reversed(self._matrices()) if not self._reached(result, name)]):
            return None
        paths = {name: _opcodes(_after(name, result)) for name in names}
        # A path with more products than the last tap's goes through a part of a layer.
        products = paths[names[0]]["dot"]
        return next(
            (name for name in names if paths[name]["reduce"] and paths[name]["dot"] == products), names[0]
        )
