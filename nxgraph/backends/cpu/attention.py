"""Attention on the CPU kernels."""

from typing import Any

from nxgraph.backends.cpu.calls import call_kernel, has_kernel_for, operand
from nxgraph.graph.composite import composite
from nxgraph.graph.dtypes import float32, int32
from nxgraph.graph.node import Node
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.paged import paged_attention
from nxgraph.nn.rotary import rotate_op
from nxgraph.nn.state import PageLayout

PAGE_SIZE = 16
TARGETS = ["nxgraph_attention"]


@composite
def rotary_attention(
    q: Tensor, k: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, **attention: Any
) -> tuple[Tensor, Tensor]:
    """Rotate the queries and keys, then do paged attention."""
    q, k = (rotate_op(x, cos, sin, interleaved) for x in (q, k))
    return paged_attention(q, k, **attention)


def _has_rotations(attention: Node) -> bool:
    """Whether the queries and the keys were just rotated by the same angles."""
    q, k = attention.named["q"], attention.named["k"]
    rotated = q.composite is rotate_op and k.composite is rotate_op
    return rotated and q.operands[1:] == k.operands[1:] and q.attrs == k.attrs and q.dtype == float32


def fuse_rotary(node: Node, new: dict[Node, Node]) -> Node | None:
    """If `node` is attention on rotated queries and keys, return one call for both, on the `new` operands."""
    if node.composite is not paged_attention or not _has_rotations(node):
        return None
    q, k = node.named["q"], node.named["k"]
    named = node.named | q.named | {"q": q.named["x"], "k": k.named["x"]}
    operands = {name: new[x] for name, x in named.items() if name != "x"}
    return rotary_attention.deferred(operands, node.attrs | q.attrs, node.type, node.location)


@rotary_attention.lowering("cpu")
@paged_attention.lowering("cpu")
def _attention(
    q: Tensor,
    k: Tensor,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    **named: Any,
) -> tuple[Tensor, Tensor] | None:
    if not has_kernel_for(q, k, *named.values()) or named["layout"] is not PageLayout.KEYS_TRANSPOSED:
        return None
    v, pool = named["v"], named["pool"]
    operands = [operand(x) for x in (q, k, v, pool)]
    operands += [operand(named[name], int32) for name in ("positions", "slots", "tables", "sequences")]
    operands += [operand(x) for x in (named["slopes"], cos, sin)]
    attributes = {
        "first_head": named["first_head"],
        "scale": float(named["scale"]),
        "window": min(int(named["window"] or 0), 1 << 30),
        "softcap": float(named["softcap"] or 0),
        "interleaved": int(bool(interleaved)),
    }
    types = [((*q.shape[:-1], v.shape[-1]), float32), operands[3]]
    out, written = call_kernel("attention", operands, types, attributes, aliases={1: 3})
    return operand(out, q.dtype), operand(written, pool.dtype)
