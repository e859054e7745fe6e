"""Neuron's custom calls, in the place of the composites and opcodes that they compute."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from nxgraph.backends.protocol import Bucketing, Platform
from nxgraph.graph.dtypes import float32
from nxgraph.graph.node import Body, Node, Spec, converted, transform
from nxgraph.hlo import Target

_PAGE_SIZE = 32  # AWS's advice for a block of the KV cache
_ACTIVATIONS = {
    "gelu": "AwsNeuronGelu",
    "gelu_python": "AwsNeuronGelu",
    "gelu_new": "AwsNeuronGeluApprxTanh",
    "gelu_accurate": "AwsNeuronGeluApprxTanh",
    "gelu_pytorch_tanh": "AwsNeuronGeluApprxTanh",
    "gelu_python_tanh": "AwsNeuronGeluApprxTanh",
    "silu": "AwsNeuronSilu",
    "swish": "AwsNeuronSilu",
}


def platform(tp: int) -> Platform:
    """The same for every chip, so one set of modules serves them all."""
    return Platform(Target("neuron", tp, _rewrite), Bucketing.AHEAD_OF_TIME, page_size=_PAGE_SIZE)


def _rewrite(outputs: list[Node], tp: int) -> list[Node]:
    bodies: dict[Body, Body] = {}

    def visit(node: Node) -> Node | None:
        if call := _replacement(node):
            return call
        if not (body := node.body):
            return None
        if body not in bodies:
            bodies[body] = body._replace(outputs=tuple(transform(body.outputs, visit)))
        return replace(node, body=bodies[body])

    return transform(outputs, visit)


def _replacement(node: Node) -> Node | None:
    if node.op == "erf":
        return _call(node, "AwsNeuronErf", node.operands)
    if node.op == "activation" and node.attrs["name"] in _ACTIVATIONS:
        return _call(node, _ACTIVATIONS[node.attrs["name"]], node.operands)
    if node.op == "rms_norm" and "weight" in node.named and node.shape[-1] > 1:
        gain = converted(node.named["weight"], float32)
        if offset := node.attrs["offset"]:
            offsets = Node("broadcast", (_scalar(offset),), gain.spec, {"dimensions": []})
            gain = Node("add", (gain, offsets), gain.spec)
        operands = (node.named["x"], gain, _scalar(node.attrs["eps"]))
        return _call(node, "AwsNeuronRmsNorm", operands, str(len(node.shape) - 1))
    return None


def _call(node: Node, target: str, operands: Sequence[Node], config: str = "") -> Node:
    """In float32, as the portable definitions are."""
    wide = tuple(converted(operand, float32) for operand in operands)
    attrs = {"target": target, "config": config}
    return converted(Node("custom-call", wide, Spec(node.shape, float32), attrs, node.location), node.dtype)


def _scalar(value: float) -> Node:
    return Node("constant", (), Spec((), float32), {"value": np.array(value, float32)})
