"""Mixtures of experts, routed for real: a token reads only the weights of the experts that it chose."""

from collections.abc import Sequence

import numpy as np

from nxgraph.errors import Error
from nxgraph.graph.composite import composite
from nxgraph.graph.dtypes import Array, float32
from nxgraph.graph.recipes import Derived, Source
from nxgraph.graph.tensor import Operand, Tensor
from nxgraph.graph.trace import op
from nxgraph.graph.weights import Size, Weights, placed
from nxgraph.nn.activations import floats, softmax
from nxgraph.nn.linear import Output, split_columns
from nxgraph.nn.parameters import window
from nxgraph.ops import collectives, indexing
from nxgraph.ops.contraction import einsum
from nxgraph.ops.elementwise import clip, maximum, where
from nxgraph.ops.reduction import top_k
from nxgraph.ops.shapes import arange
from nxgraph.quant import int8 as quantize


@op
def route(logits: Operand, k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """Each token's `k` experts, as (float32 shares, indices), both `[tokens, k]`."""
    logits = floats(logits)
    if logits.ndim != 2:
        raise Error(f"a router's logits are [tokens, experts], not {logits}")
    if not isinstance(k, int) or not 1 <= k <= logits.shape[1]:
        raise Error(f"a token cannot choose {k!r} of {logits.shape[1]} experts")
    shares, chosen = top_k(softmax(logits.astype(float32)), k)
    return shares / shares.sum(-1, keepdims=True) if renormalize else shares, chosen


@composite(by_size=True)
def expert_linear_op(x: Tensor, weight: Tensor, scales: Tensor | None, chosen: Tensor) -> Tensor:
    """`x` is [tokens, k, in], or [tokens, 1, in] where a token gives all its experts the same input."""
    experts, columns = len(weight), x.shape[-1]
    if chosen.size < experts:
        own_scales = None if scales is None else indexing.gather(scales, chosen, 0)
        own = quantize.widened(indexing.gather(weight, chosen, 0), own_scales, columns, x.dtype)
        return einsum("...i,...ni->...n", x, own, dtype=float32)
    # With this many tokens every expert is read anyway, and one product for each is far quicker.
    uses = (chosen[..., None] == arange(experts))[..., None]
    inputs = where(uses, x[:, :, None], 0).sum(1) / maximum(uses.sum(1), 1)  # a choice may repeat
    matrices = quantize.widened(weight, scales, columns, x.dtype)
    outputs = einsum("tei,eni->ten", inputs, matrices, dtype=float32)
    return where(uses, outputs[:, None], 0).sum(2)


def _stack(*matrices: Array) -> Array:
    same = all(matrix.dtype == matrices[0].dtype for matrix in matrices)
    return np.stack(matrices if same else [matrix.astype(float32) for matrix in matrices])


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
    x, output, count = (
        x[:, None] if x.ndim == 2 else x,
        Output.of(out),
        experts if isinstance(w, Weights) else len(w),
    )
    if not count:
        raise Error(
            "expert_linear needs a list of each expert's weights, or one stacked tensor and `experts`"
        )
    if x.ndim != 3 or chosen.ndim != 2 or x.shape[:2] not in (chosen.shape, (len(chosen), 1)):
        raise Error(f"the experts' input {x} does not fit the choice {chosen}")
    collectives.require_whole(x, [0, 1], "route")
    shape = (output.size * part[1], x.shape[-1])
    source: Source
    if isinstance(w, Weights):
        root = Weights(w.manifest)
        stored = [root.declare(w.path, (count, *shape))]
        source = stored[0]
    else:
        root, stored = w[0], [expert.declare("weight", shape) for expert in w]
        source = Derived(_stack, tuple(stored))
    source = window(source, 1, range(output.size * part[0], output.size * (part[0] + 1)), shape[0])
    columns = split_columns(x, output)
    sharding = columns or output.rows
    matrices = placed(
        source,
        (count, output.size, shape[1]),
        sharding and sharding.at(sharding.axis + 1),
        root.matrix_dtype(*stored),
    )
    weight, scales = quantize.quantized(matrices) if root.manifest.quantize else (matrices.local, None)
    indexing.note_lookup(chosen, count)
    y = expert_linear_op(
        collectives.masked(x, 0), weight, scales, clip(collectives.replicate(chosen), 0, count - 1)
    )
    if shares is not None:
        y = (y * shares[..., None]).sum(1)
    y = output.unflatten(y, y.shape[:-1])
    return (collectives.summed(y) if columns else y).astype(x.dtype)
