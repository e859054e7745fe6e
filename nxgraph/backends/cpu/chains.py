"""Joining kernel calls into chains. A chain is one custom call, which kernels/calls/chain.h reads.

A Llama's whole step is one chain. Where an XLA operation needs a kernel's result, a new chain starts.
"""

import struct
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from nxgraph.graph import primitives
from nxgraph.graph.custom_call import custom_call, lowering_trace
from nxgraph.graph.dtypes import int32, uint8
from nxgraph.graph.node import Node, Spec, ordered
from nxgraph.graph.tensor import Tensor, placeholder
from nxgraph.util.arithmetic import ceil_div

# These are numbered as in kernels/calls/handlers.cc.
_KERNELS = [
    "linear",
    "embedding",
    "norm",
    "attention",
    "route",
    "convolution",
    "linear_attention",
    "elementwise",
]
_ALIGNMENT = 64

_Value: TypeAlias = tuple[Node, int]  # a kernel call, and the number of one of its results


class _Workspace:
    """Places the values that stay inside a chain in one buffer. Sizes and offsets count cache lines."""

    def __init__(self) -> None:
        self.size = 1
        self._free: dict[int, list[int]] = defaultdict(list)

    def take(self, spec: Spec) -> int:
        if free := self._free[lines := ceil_div(spec.nbytes, _ALIGNMENT)]:
            return free.pop()
        self.size += lines
        return self.size - lines

    def release(self, spec: Spec, offset: int) -> None:
        self._free[ceil_div(spec.nbytes, _ALIGNMENT)].append(offset)


def _spec(value: _Value) -> Spec:
    call, index = value
    assert isinstance(call.type, list)
    return call.type[index]


def _integer(number: float) -> int:
    if not isinstance(number, float):
        return number
    with np.errstate(over="ignore"):
        return int(struct.unpack("i", np.float32(number).tobytes())[0])


def _chain(
    calls: Sequence[Node], values: dict[Node, _Value], needed: set[_Value], new: dict[Node, Node]
) -> dict[_Value, Node]:
    """Make one custom call. Return those of the values that are `needed` outside it."""
    members = set(calls)
    inner = {x: values[x] for call in calls for x in call.operands if x in values and values[x][0] in members}
    outer = dict.fromkeys(x for call in calls for x in call.operands if x not in inner)
    operands = {x: n for n, x in enumerate(outer)}
    # A value that overwrites another shares its place, so only the first of such a line has one.
    first: dict[_Value, _Value] = {}
    for call in calls:
        for index in range(len(call.type)):
            old = call.operands[call.attrs["aliases"][index]] if index in call.attrs["aliases"] else None
            first[call, index] = first[inner[old]] if old in inner else (call, index)
    returned = {first[v]: None for v in first if v in needed or v[1] in v[0].attrs["aliases"]}
    results = {value: n for n, value in enumerate(returned)}
    readers = Counter(first[inner[x]] for call in calls for x in call.operands if x in inner)

    workspace, offsets, integers = _Workspace(), dict[_Value, int](), [len(calls)]

    def place(value: _Value) -> tuple[int, int]:
        return len(operands) + results.get(value, len(results)), offsets.get(value, 0)

    for call in calls:
        own = [first[call, index] for index in range(len(call.type))]
        offsets |= {value: workspace.take(_spec(value)) for value in own if value not in results}
        integers += [_KERNELS.index(call.attrs["name"]), *map(_integer, call.attrs["numbers"])]
        for x in call.operands:
            integers += [
                *(place(first[inner[x]]) if x in inner else (operands[x], 0)),
                len(x.shape),
                *x.shape,
            ]
        for value in own:
            integers += [*place(value), len(_spec(value).shape), *_spec(value).shape]
        read = [first[inner[x]] for x in call.operands if x in inner]
        readers.subtract(read)
        for value in dict.fromkeys(read + own):
            if value in offsets and not readers[value]:
                workspace.release(_spec(value), offsets[value])

    aliases = {
        n: 1 + operands[call.operands[call.attrs["aliases"][index]]]
        for (call, index), n in results.items()
        if index in call.attrs["aliases"]
    }
    outputs = custom_call(
        "nxgraph_chain",
        Tensor(primitives.constant(integers, int32)),
        *(Tensor(new[x]) for x in operands),
        results=[*(placeholder(_spec(value)) for value in results), ((workspace.size * _ALIGNMENT,), uint8)],
        attributes={"replicas": lowering_trace().replicas},
        aliases=aliases,
    )
    node = outputs[0].node.operands[0]
    node.location, node.attrs["calls"] = calls[0].location, [call.attrs["name"] for call in calls]
    return {value: outputs[results[first[value]]].node for value in first if value in needed}


def join(outputs: list[Node]) -> list[Node]:
    """Replace a graph's kernel calls by as few chains as its other operations allow."""
    values: dict[Node, _Value] = {}  # each result of a call, under any shape
    # A call's level is its chain. Another node's level is the first chain that may read it.
    level: dict[Node, int] = {}
    calls, others = defaultdict[int, list[Node]](list), defaultdict[int, list[Node]](list)
    for node in ordered(outputs):
        source = node.operands[0] if node.op in ("get-tuple-element", "reshape") else None
        if source and (source.op == "kernel" or source in values):
            values[node] = values.get(source) or (source, node.attrs["index"])
            level[node] = level[source]
            continue
        is_call = node.op == "kernel"
        level[node] = max([level[x] + (x in values and not is_call) for x in node.operands], default=0)
        (calls if is_call else others)[level[node]].append(node)
    if not calls:
        return outputs
    readers = (node for group in (*calls.values(), *others.values()) for node in group)
    outside = [x for node in readers for x in node.operands if x in values and level[x] < level[node]]
    views = dict.fromkeys(outside + [x for x in outputs if x in values])
    needed, views_by_level = {values[x] for x in views}, defaultdict[int, list[Node]](list)
    for x in views:
        views_by_level[level[x]].append(x)

    new: dict[Node, Node] = {}
    for number in sorted({*calls, *others}):
        for node in others[number]:
            new[node] = node.with_operands(tuple([new[x] for x in node.operands])) if node.operands else node
        results = _chain(calls[number], values, needed, new) if calls[number] else {}
        for x in views_by_level[number]:
            result = results[values[x]]
            new[x] = result if result.shape == x.shape else primitives.reshape(result, x.shape)
    return [new[node] for node in outputs]
