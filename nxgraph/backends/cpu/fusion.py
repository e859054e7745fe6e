"""Finds the operations that each call of the linear kernel can take in.

Only the graph's structure decides, never its sizes, so a token's result is the same in every bucket.
Only float32 values are fused away, as a 16-bit one would lose its rounding.
"""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from nxgraph.backends.cpu.calls import ACTIVATIONS, FORMATS
from nxgraph.graph.dtypes import float32
from nxgraph.graph.node import Node, ordered


@dataclass(frozen=True)
class Fusion:
    """`activation(layers[0]) * layers[1] + residual` if `gated`; otherwise one result for each layer."""

    layers: tuple[Node, ...]
    activation: str | None = None
    gated: bool = False
    residual: Node | None = None

    @property
    def plain(self) -> bool:
        return not (self.activation or self.residual)


def _is_layer(node: Node) -> bool:
    """Only a stored weight can be packed while loading."""
    readable = node.op in ("linear", "expert_linear") and node.attrs["format"] in FORMATS
    return readable and node.named["weight"].op == "weight" and 0 not in node.shape


def _kinship(layer: Node) -> Hashable:
    """Layers that agree in this can share a call."""
    named = layer.named
    return named["x"], named.get("chosen"), named["weight"].dtype


def _grown(node: Node, fusions: dict[Node, Fusion]) -> tuple[Fusion, Sequence[Node]] | None:
    """The fusion that ends in `node`, and the operands whose `fusions` it takes over."""
    if node.op == "activation" and node.attrs["name"] in ACTIVATIONS:
        inner = fusions.get(node.operands[0])
        return (
            (replace(inner, activation=node.attrs["name"]), node.operands) if inner and inner.plain else None
        )
    for a, b in (node.operands, node.operands[::-1]) if node.op in ("add", "multiply") else ():
        inner, other = fusions.get(a), fusions.get(b)
        if not inner or inner.residual:
            continue
        if node.op == "add":
            return replace(inner, residual=b), [a]
        is_gate = inner.activation and not inner.gated
        if is_gate and other and other.plain and _kinship(inner.layers[0]) == _kinship(b):
            return replace(inner, layers=(*inner.layers, b), gated=True), [a, b]
    return None


def find_fusions(outputs: Sequence[Node]) -> dict[Node, Fusion]:
    """For each node that the linear kernel will compute, the call that does."""
    nodes = ordered(outputs)
    uses = Counter([*outputs, *(operand for node in nodes for operand in node.operands)])
    fusions: dict[Node, Fusion] = {}
    for node in nodes:
        if _is_layer(node):
            fusions[node] = Fusion((node,))
            continue
        private = {
            x: fusions[x] for x in node.operands if x in fusions and uses[x] == 1 and x.dtype == float32
        }
        if grown := _grown(node, private):
            fusions[node], taken = grown
            for operand in taken:
                del fusions[operand]

    families: dict[Hashable, list[Node]] = {}
    for node, fusion in fusions.items():
        if fusion.plain:
            families.setdefault(_kinship(node), []).append(node)
    for family in families.values():
        fusions |= dict.fromkeys(family, Fusion(tuple(family)))
    return fusions
