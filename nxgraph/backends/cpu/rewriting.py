"""Puts kernels in the place of composites. Those that it leaves keep their portable definitions."""

from dataclasses import replace

from nxgraph.backends.cpu import calls
from nxgraph.backends.cpu.fusion import Fusion, find_fusions
from nxgraph.graph.dtypes import float32
from nxgraph.graph.node import Node, ordered
from nxgraph.nn.state import PageLayout


def _rotations(attention: Node) -> tuple[Node, Node] | None:
    q, k = attention.named["q"], attention.named["k"]
    alike = q.op == k.op == "rotate" and q.operands[1:] == k.operands[1:] and q.attrs == k.attrs
    return (q, k) if alike and q.dtype == float32 else None


def _collectives_form_a_chain(outputs: list[Node]) -> bool:
    """Whether each needs the one before. If not, replicas might wait for each other in different ones."""
    count, behind = 0, dict[Node, int]()
    for node in ordered(outputs):
        behind[node] = max((behind[operand] for operand in node.operands), default=0)
        if node.op in ("all-reduce", "all-gather"):
            if behind[node] < count:
                return False
            behind[node] = count = count + 1
    return True


class _Rewriter:
    """Patterns are matched in the old graph, and calls are built on the operands of the new one."""

    def __init__(self, outputs: list[Node], tp: int, threads: int) -> None:
        self._tp = tp
        self._may_spin = 1 < tp <= threads and _collectives_form_a_chain(outputs)
        self._fusions = find_fusions(outputs)
        self._results: dict[Node, list[Node]] = {}  # of the composites that became calls
        self.new: dict[Node, Node] = {}

    def visit(self, node: Node) -> None:
        if node in self.new:
            return
        if fusion := self._fusions.get(node):
            self.new |= zip(fusion.layers if fusion.plain else [node], self._linear(fusion), strict=True)
        elif node.op == "get-tuple-element" and node.operands[0] in self._results:
            self.new[node] = self._results[node.operands[0]][node.attrs["index"]]
        elif results := self._kernel(node):
            self._results[node], self.new[node] = results, results[0]
        else:
            self.new[node] = self._moved(node)

    def _moved(self, node: Node) -> Node:
        # A sibling layer's weights may not have been visited yet, but weights never change.
        operands = tuple(x if x.op == "weight" else self.new[x] for x in node.operands)
        return node if operands == node.operands else replace(node, operands=operands)

    def _linear(self, fusion: Fusion) -> list[Node]:
        x = fusion.layers[0].named["x"]
        return calls.linear(
            [self._moved(layer) for layer in fusion.layers],
            self._tp,
            norm=self._moved(x) if x.op in calls.NORMS and x.dtype == float32 else None,
            activation=fusion.activation,
            gated=fusion.gated,
            residual=fusion.residual and self.new[fusion.residual],
        )

    def _kernel(self, node: Node) -> list[Node] | None:
        if node.op == "all-reduce" and self._may_spin and node.operands[0] in self._fusions:
            return calls.all_reduce(self._moved(node), self._tp)
        if not node.body or any(0 in operand.shape for operand in node.operands):
            return None
        if node.op in calls.NORMS:
            return calls.norm(self._moved(node), self._tp)
        if (
            node.op == "embedding"
            and node.attrs["format"] in calls.FORMATS
            and node.named["table"].op == "weight"
        ):
            return calls.embedding(self._moved(node))
        if node.op == "choose":
            return calls.choose(self._moved(node), self._tp)
        if node.op == "paged_attention" and node.attrs["layout"] is PageLayout.KEYS_TRANSPOSED:
            rotations = _rotations(node)
            moved = rotations and (self._moved(rotations[0]), self._moved(rotations[1]))
            return calls.attention(self._moved(node), self._tp, moved)
        return None


def rewrite(outputs: list[Node], tp: int, threads: int) -> list[Node]:
    rewriter = _Rewriter(outputs, tp, threads)
    for node in ordered(outputs):
        rewriter.visit(node)
    return [rewriter.new[node] for node in outputs]
