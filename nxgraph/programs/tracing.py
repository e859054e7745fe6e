"""Running a model function on tensors, for one number of tokens."""

from collections.abc import Callable
from typing import Any, NamedTuple

from nxgraph.errors import Error
from nxgraph.graph import dtypes
from nxgraph.graph.node import Lookup, Node, Spec, ordered
from nxgraph.graph.sharding import Sharding
from nxgraph.graph.tensor import Tensor, placeholder
from nxgraph.graph.trace import Trace, error_at
from nxgraph.graph.weights import Manifest, Weights
from nxgraph.nn.cache import Cache
from nxgraph.nn.state import CacheSpec
from nxgraph.ops import collectives
from nxgraph.registry import Architecture, Config

LOGITS = "logits"  # Every model has this tap, which can only be read.


class Sizes(NamedTuple):
    """A step's tokens, and the keys that each of them has scores for."""

    tokens: int
    keys: int


class Graph(NamedTuple):
    """A model's body, from ids, positions and lengths to hidden states, or its head, from those to logits.

    In a model with adapters to choose from, each token's adapter is one more input of both.
    """

    inputs: list[Node]
    result: Node
    taps: dict[str, Node]
    reads: tuple[Node, ...] = ()  # of the cache

    @property
    def outputs(self) -> list[Node]:
        return [self.result, *self.reads, *self.taps.values()]


class AttentionLayer(NamedTuple):
    """The arguments of `attention_weights`. Each tensor is recorded by a tap that users do not see."""

    taps: dict[str, str]  # by argument
    options: dict[str, Any]


class Traced(NamedTuple):
    sizes: Sizes
    body: Graph
    head: Graph
    logits_sharding: Sharding | None
    cache_spec: CacheSpec
    lookups: list[Lookup]
    attention: list[AttentionLayer]

    @property
    def outputs(self) -> list[Node]:
        return self.body.outputs + self.head.outputs


def _taps(trace: Trace) -> dict[str, Node]:
    return {name: collectives.replicate(x).node for name, x in trace.taps.items()}


def _tap_attention(trace: Trace) -> list[AttentionLayer]:
    layers = []
    for n, (tensors, options) in enumerate(trace.attention):
        names = {part: f"<{part} of attention {n}>" for part in tensors}
        trace.taps |= {names[part]: x for part, x in tensors.items()}
        layers.append(AttentionLayer(names, options))
    return layers


def _adapters(trace: Trace, manifest: Manifest, tokens: int) -> list[Node]:
    """Give the trace an input for each token's adapter, if the model has some to choose from."""
    if not manifest.adapter_names:
        return []
    trace.adapters = placeholder(Spec((tokens,), dtypes.int32))
    return [trace.adapters.node]


def trace_model(function: Architecture, config: Config, manifest: Manifest, tp: int, sizes: Sizes) -> Traced:
    name = getattr(function, "__name__", "the model function")
    symbols = {sizes.keys: "keys", sizes.tokens: "tokens"}

    def call(part: Callable[..., object], *arguments: object) -> object:
        try:
            return part(*arguments)
        except AttributeError as error:
            if error.obj is not config:
                raise
            raise Error(f"{name} needs {error.name!r}, which the config lacks") from error

    with Trace(tp, symbols) as trace:
        trace.is_model = True
        ids, positions, lengths = inputs = [
            placeholder(Spec((sizes.tokens,), dtypes.int32)) for _ in range(3)
        ]
        nodes = [x.node for x in inputs] + _adapters(trace, manifest, sizes.tokens)
        match call(function, config, Weights(manifest), ids, Cache(positions, lengths, sizes.keys)):
            case (Tensor() as hidden, head, Cache() as cache) if callable(head):
                cache.require_latest()
                cache.spec.settle()
            case _:
                raise Error(f"{name} must return (hidden states, a function from them to logits, the cache)")
        if hidden.ndim != 2 or len(hidden) != len(ids):
            raise Error(f"{name} must return hidden states as [tokens, width], not {hidden}")
        attention = _tap_attention(trace)
        body = Graph(nodes, collectives.replicate(hidden).node, _taps(trace), cache.reads)
    for node in ordered(body.outputs) if cache.spec.is_recurrent else ():
        if node.op == "input" and node not in body.inputs:
            raise error_at(
                node.location, "a tensor from the step of cache.scan is used outside it: return it"
            )
    with Trace(tp, symbols) as head_trace:
        head_trace.is_model = True
        hidden = placeholder(body.result.spec)
        nodes = [hidden.node, *_adapters(head_trace, manifest, sizes.tokens)]
        logits = call(head, hidden)
        if not isinstance(logits, Tensor) or logits.ndim != 2 or len(logits) != len(hidden):
            raise Error(f"a model's head must turn {hidden} into [tokens, vocabulary], not {logits}")
        logits = logits.astype(dtypes.float32)
        if logits.sharding and logits.sharding.axis == 0:
            logits = collectives.replicate(logits)
        if twice := sorted(body.taps.keys() & head_trace.taps.keys()):
            raise Error(f"{name} and its head both tap a tensor as {twice[0]!r}: rename one")
        head_trace.taps[LOGITS] = logits
        projection = Graph(nodes, logits.node, _taps(head_trace))
    return Traced(sizes, body, projection, logits.sharding, cache.spec, trace.lookups, attention)
