"""The composites that fusion makes. Each is defined by the operations that it replaces."""

from typing import Any, NamedTuple

from nxgraph.graph import primitives
from nxgraph.graph.composite import Composite, composite
from nxgraph.graph.node import Node
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.activations import activation_op
from nxgraph.nn.experts import clamped_swiglu_op


class Call(NamedTuple):
    """A call that was fused into another: its composite, and the names of its other operands than `x`."""

    composite: Composite[Tensor]
    operands: tuple[str, ...]
    attrs: tuple[tuple[str, Any], ...]

    @staticmethod
    def of(node: Node) -> "Call":
        assert node.body and isinstance(node.composite, Composite)
        return Call(node.composite, tuple(n for n in node.body.names if n != "x"), tuple(node.attrs.items()))

    def arguments(self, prefix: str, operands: dict[str, Tensor]) -> dict[str, Any]:
        """The call's arguments other than `x`. The fused composite has its operands under `prefix`."""
        return dict(self.attrs) | {name: operands[f"{prefix}_{name}"] for name in self.operands}


@composite
def fused_linear(
    x: Tensor,
    factor: Tensor | None,
    residual: Tensor | None,
    second_residual: Tensor | None,
    norm: Call | None,
    layers: tuple[Call, ...],
    activation: str | None,
    gated: bool,
    clamp: tuple[float, float] | None,
    **operands: Tensor,
) -> tuple[Tensor, ...]:
    """Apply linear layers to `norm(x)`.

    With more to do, the one result is `activation(first) * second * factor + residuals`, where only a gated
    call has a second layer. With `clamp`, their product is the clamped SwiGLU. The `factor` is one number, or
    one for each token. Operands are named as in `norm_weight` and `layer0_bias`.
    """
    x = norm.composite(x, **norm.arguments("norm", operands)) if norm else x
    first, *others = (
        call.composite(x, **call.arguments(f"layer{n}", operands)) for n, call in enumerate(layers)
    )
    first = activation_op(first, activation) if activation else first
    if gated:
        first = clamped_swiglu_op(first, others.pop(), *clamp) if clamp else first * others.pop()
    if factor is not None:
        first = first * factor.reshape(-1, *[1] * (first.ndim - 1))
    for term in (residual, second_residual):
        first = first if term is None else first + term
    return first, *others


@composite
def spinning_all_reduce(x: Tensor) -> Tensor:
    """An all-reduce in which the replicas may spin while they wait for each other."""
    return Tensor(primitives.all_reduce(x.node))
