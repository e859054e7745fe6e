"""Sums of exponentials in log space, as in scipy.special and jax.nn. They compute in float32."""

import math

from nxgraph.graph.dtypes import float32
from nxgraph.graph.tensor import Axes, Operand, Tensor, axes_of
from nxgraph.graph.trace import op
from nxgraph.ops.elementwise import exp, isfinite, log, log1p, maximum, typed, where


@op
def softplus(x: Operand) -> Tensor:
    """Compute log(1 + exp(x)), without overflow for a large x or cancellation for a very negative one."""
    (x,) = typed("softplus", "floats", x)
    wide = x.astype(float32)
    return (maximum(wide, 0) + log1p(exp(-abs(wide)))).astype(x.dtype)


@op
def logaddexp(a: Operand, b: Operand) -> Tensor:
    """Compute log(exp(a) + exp(b)) without overflow."""
    a, b = typed("logaddexp", "floats", a, b)
    x, y = a.astype(float32), b.astype(float32)
    gap = where(x == y, 0, abs(x - y))  # The difference of equal infinities is NaN.
    return (maximum(x, y) + log1p(exp(-gap))).astype(a.dtype)


@op
def logsumexp(x: Operand, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
    """Compute log(sum(exp(x))) without overflow. An empty axis gives -inf."""
    (x,) = typed("logsumexp", "floats", x)
    wide, axes = x.astype(float32), axes_of(x, axis)
    if x.size:
        greatest = wide.max(axes, keepdims=True)
        shift = where(isfinite(greatest), greatest, 0)
        result = log(exp(wide - shift).sum(axes, keepdims=True)) + shift
    else:
        result = wide.sum(axes, keepdims=True) - math.inf
    return (result if keepdims else result.squeeze(axes)).astype(x.dtype)
