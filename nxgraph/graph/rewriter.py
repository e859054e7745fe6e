"""Replacing composites by their lowerings. Every backend uses this one rewriter."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from nxgraph.errors import Error
from nxgraph.graph.composite import results_of
from nxgraph.graph.custom_call import Library, LoweringTrace
from nxgraph.graph.node import Body, Node, Operation, transform
from nxgraph.graph.tensor import Tensor
from nxgraph.graph.trace import error_at

Lowering: TypeAlias = Callable[..., Any]


class Rewriter:
    """Rewrites the graphs of one model or jitted function for a platform.

    `fuse` runs first, and may replace patterns by composites. `opcodes` has lowerings for HLO opcodes, and
    `composites` has some to use in place of the platform's. `finish` runs last, on each graph and body.
    The rewriter keeps each lowering and library as it first found them, so all of a model's buckets agree.
    """

    def __init__(
        self,
        platform: str,
        *,
        fuse: Callable[[list[Node], int], list[Node]] | None = None,
        opcodes: Mapping[str, Lowering] | None = None,
        composites: Mapping[Operation, Lowering] | None = None,
        finish: Callable[[list[Node]], list[Node]] = list,
    ) -> None:
        self.platform, self._fuse, self._opcodes, self.finish = platform, fuse, opcodes or {}, finish
        self._lowerings: dict[Operation, Lowering | None] = dict(composites or {})
        self._libraries: dict[str, Library] = {}

    def __call__(self, outputs: list[Node], tp: int) -> list[Node]:
        with LoweringTrace(self.platform, tp, self._libraries):
            return _Pass(self).graph(self._fuse(outputs, tp) if self._fuse else outputs)

    def lowering(self, node: Node) -> Lowering | None:
        if composite := node.composite:
            return self._lowerings.setdefault(composite, composite.lowerings.get(self.platform))
        return self._opcodes.get(node.op)


class _Pass:
    """One rewrite. Inside its own lowering, an operation is `active`, and keeps its definition."""

    def __init__(self, rewriter: Rewriter, active: tuple[Lowering, ...] = ()) -> None:
        self._rewriter, self._active = rewriter, active
        self._bodies: dict[Body, Body] = {}

    def graph(self, outputs: Sequence[Node]) -> list[Node]:
        return self._rewriter.finish(transform(outputs, self._visit))

    def _visit(self, node: Node) -> Node | list[Node] | None:
        lowering = self._rewriter.lowering(node)
        if lowering and lowering not in self._active and (results := self._lower(node, lowering)):
            return results if isinstance(node.type, list) else results[0]
        if not (body := node.body):
            return None
        if body.retrace and not body.outputs:
            body = body.retrace(node.operands, node.attrs)
        if body not in self._bodies:
            self._bodies[body] = body._replace(outputs=tuple(self.graph(body.outputs)))
        return Node(node.op, node.operands, node.type, node.attrs, node.location, self._bodies[body])

    def _lower(self, node: Node, lowering: Lowering) -> list[Node] | None:
        """Run a lowering, check its results, and rewrite the nodes that it made."""
        if node.body:
            result = lowering(**{name: Tensor(x) for name, x in node.named.items()}, **node.attrs)
        else:
            result = lowering(*map(Tensor, node.operands), **node.attrs)
        if result is None or result is NotImplemented:
            return None
        results = self._checked(node, result)
        inner = _Pass(self._rewriter, (*self._active, lowering))

        def visit(new: Node) -> Node | list[Node] | None:
            if new.location:  # The HLO names the line that used the operation, not one of the lowering.
                new.location = node.location
            return inner._visit(new)

        # A lowering may look through a reshape and a conversion. What it finds there is already rewritten.
        keep = list(node.operands)
        for operand in keep:
            keep += operand.operands if operand.op in ("reshape", "convert") else ()
        return transform(results, visit, keep=keep)

    def _checked(self, node: Node, result: Any) -> list[Node]:
        source = f"the {self._rewriter.platform} lowering of {node.name}"
        try:
            results = [x.node for x in results_of(result, source)]
        except Error as error:
            raise error_at(node.location, str(error)) from None
        found, expected = [x.spec for x in results], node.type if isinstance(node.type, list) else [node.type]
        if found != expected:
            ours, theirs = (", ".join(map(str, specs)) for specs in (found, expected))
            raise error_at(node.location, f"{source} returns {ours}, but the definition returns {theirs}")
        return results
