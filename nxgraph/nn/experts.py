"""Mixture-of-experts layers. A token reads only the weights of the experts that it is routed to."""

import functools
from collections.abc import Sequence

from nxgraph import quant
from nxgraph.errors import Error
from nxgraph.graph.composite import Composite
from nxgraph.graph.dtypes import float32
from nxgraph.graph.tensor import Operand, Tensor
from nxgraph.graph.trace import op
from nxgraph.graph.weights import Size, Weights
from nxgraph.nn.activations import floats, softmax
from nxgraph.nn.linear import Output, split_columns
from nxgraph.ops import collectives, indexing
from nxgraph.ops.contraction import einsum
from nxgraph.ops.elementwise import clip, maximum, where
from nxgraph.ops.reduction import top_k
from nxgraph.ops.shapes import arange
from nxgraph.quant.format import Format
from nxgraph.quant.source import MatrixSource


@op
def route(logits: Operand, k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """Choose each token's top `k` experts. Return float32 routing weights and indices, both `[tokens, k]`."""
    logits = floats(logits)
    if logits.ndim != 2:
        raise Error(f"a router's logits are [tokens, experts], not {logits}")
    if not isinstance(k, int) or not 1 <= k <= logits.shape[1]:
        raise Error(f"a token cannot choose {k!r} of {logits.shape[1]} experts")
    shares, chosen = top_k(softmax(logits.astype(float32)), k)
    return shares / shares.sum(-1, keepdims=True) if renormalize else shares, chosen


@functools.partial(Composite, by_size=True)
def expert_linear_op(x: Tensor, *, chosen: Tensor, format: Format, **tensors: Tensor) -> Tensor:
    """Multiply `x` by the `chosen` experts' matrices, which are the format's `tensors`.

    `x` is [tokens, k, in], or [tokens, 1, in] if each token gives all its experts the same input.
    """
    experts, columns = len(tensors["weight"]), x.shape[-1]
    if chosen.size < experts:
        gathered = {name: indexing.gather(tensor, chosen, 0) for name, tensor in tensors.items()}
        own = format.dequantize(gathered, columns, x.dtype)
        return einsum("...i,...ni->...n", x, own, dtype=float32)
    # With this many tokens every expert is read anyway, and one product per expert is much faster.
    uses = (chosen[..., None] == arange(experts))[..., None]
    inputs = where(uses, x[:, :, None], 0).sum(1) / maximum(uses.sum(1), 1)  # A choice may repeat.
    matrices = format.dequantize(tensors, columns, x.dtype)
    outputs = einsum("tei,eni->ten", inputs, matrices, dtype=float32)
    return where(uses, outputs[:, None], 0).sum(2)


@op
def expert_linear(
    w: Weights | Sequence[Weights],
    x: Tensor,
    chosen: Tensor,
    out: Size,
    *,
    experts: int | None = None,
    part: tuple[int, int] = (0, 1),
    shares: Tensor | None = None,
) -> Tensor:
    """Apply each token's `chosen` experts to `x`, which is [tokens, in] or [tokens, k, in].

    `w` lists each expert's linear layer, or names one tensor of `experts` stacked matrices. `part=(i, n)`
    reads the i-th of n fused parts. The result is [tokens, k, out], or its sum weighted by `shares`.
    A token that chooses an expert twice must give it the same input both times.
    """
    x, output = x[:, None] if x.ndim == 2 else x, Output.of(out)
    count = experts if isinstance(w, Weights) else len(w)
    if not count:
        raise Error(
            "expert_linear needs a list of each expert's weights, or one stacked tensor and `experts`"
        )
    if x.ndim != 3 or chosen.ndim != 2 or x.shape[:2] not in (chosen.shape, (len(chosen), 1)):
        raise Error(f"the experts' input {x} does not fit the choice {chosen}")
    collectives.require_whole(x, [0, 1], "route")
    shape = (output.size * part[1], x.shape[-1])
    rows, columns = range(output.size * part[0], output.size * (part[0] + 1)), split_columns(x, output)
    layers = w if isinstance(w, Weights) else tuple(w)
    source = MatrixSource(layers, shape, rows, columns or output.rows, experts=count)
    matrix = quant.format_of(source.layer.manifest).load(source)
    indexing.note_lookup(chosen, count)
    clipped = clip(collectives.replicate(chosen), 0, count - 1)
    y = expert_linear_op(collectives.masked(x, 0), **matrix.tensors, chosen=clipped, format=matrix.format)
    if shares is not None:
        y = (y * shares[..., None]).sum(1)
    y = output.unflatten(y, y.shape[:-1])
    return (collectives.summed(y) if columns else y).astype(x.dtype)
