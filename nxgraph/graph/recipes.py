"""Recipes for the arrays that stay on the devices. Equal recipes share one buffer among all programs."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Literal, TypeAlias

from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Node, Shape, Spec
from nxgraph.graph.sharding import Sharding
from nxgraph.graph.trace import emit

Init: TypeAlias = Literal["normal", "ones", "zeros"]


@dataclass(frozen=True)
class Stored:
    """A tensor of the checkpoint. `init` says how random weights fill it."""

    name: str
    shape: Shape
    init: Init = "normal"


@dataclass(frozen=True)
class Shard:
    """Each device's part of `source`, with zeros for padding."""

    source: Source
    sharding: Sharding


@dataclass(frozen=True)
class Derived:
    """`function(*inputs, *args)`, computed on the host while loading."""

    function: Callable[..., Array]
    inputs: tuple[Source, ...]
    args: tuple[Hashable, ...] = ()


@dataclass(frozen=True)
class Rank:
    """Each device's number, as int32[1]. It is an input because Neuron has no replica-id."""


Source: TypeAlias = Stored | Shard | Derived | Rank


def weight(source: Source, spec: Spec) -> Node:
    return emit("weight", (), spec, source=source)


def derive(node: Node, function: Callable[..., Array], spec: Spec, *args: Hashable) -> Node:
    """The weight that `function(array, *args)` makes of the weight `node`."""
    return weight(Derived(function, (node.attrs["source"],), args), spec)
