"""Activations and softmax. Each of transformers' activation names gets its exact formula."""

import math
from collections.abc import Callable
from numbers import Real

from nxgraph.errors import Error
from nxgraph.graph.composite import composite
from nxgraph.graph.dtypes import FLOATS, float32
from nxgraph.graph.tensor import Operand, Tensor, tensor
from nxgraph.graph.trace import op
from nxgraph.ops.elementwise import clip, erf, exp, log, maximum, sigmoid, tanh


def _gelu_erf(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _gelu_tanh(x: Tensor) -> Tensor:
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


# The functions by canonical name. The composite carries that name, and lowerings choose a kernel by it.
FUNCTIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": _gelu_erf,
    "gelu_10": lambda x: clip(_gelu_erf(x), -10, 10),
    "gelu_new": _gelu_tanh,
    "gelu_fast": lambda x: 0.5 * x * (1 + tanh(0.7978845608 * x * (1 + 0.044715 * x * x))),
    "quick_gelu": lambda x: x * sigmoid(1.702 * x),
    "relu": lambda x: maximum(x, 0),
    "relu2": lambda x: maximum(x, 0) ** 2,
    "silu": lambda x: x * sigmoid(x),
    "sigmoid": sigmoid,
    "tanh": tanh,
}
# The canonical name for each name that a config may use.
ACTIVATIONS = {name: name for name in FUNCTIONS} | {
    "gelu_python": "gelu",
    "gelu_accurate": "gelu_new",
    "gelu_pytorch_tanh": "gelu_new",
    "gelu_python_tanh": "gelu_new",
    "swish": "silu",
}


def canonical_name(name: str) -> str:
    if not isinstance(name, str) or name not in ACTIVATIONS:
        raise Error(f"unknown activation {name!r}: choose from {', '.join(ACTIVATIONS)}")
    return ACTIVATIONS[name]


def floats(x: Operand) -> Tensor:
    """Convert `x` to float32, unless it already has a floating-point type."""
    x = tensor(x)
    return x if x.dtype in FLOATS else x.astype(float32)


@composite
def activation_op(x: Tensor, name: str) -> Tensor:
    return FUNCTIONS[name](x.astype(float32)).astype(x.dtype)


@op
def activation(name: str, x: Operand) -> Tensor:
    """Apply the activation that a transformers config calls `name`."""
    name, x = canonical_name(name), floats(x)
    return Tensor(activation_op(x.local, name).node, x.sharding)


def gelu(x: Operand) -> Tensor:
    """Apply the exact GELU. `activation` has the approximations."""
    return activation("gelu", x)


def silu(x: Operand) -> Tensor:
    """Compute `x * sigmoid(x)`."""
    return activation("silu", x)


def relu(x: Operand) -> Tensor:
    """Compute `maximum(x, 0)`."""
    return activation("relu", x)


def checked_cap(cap: float) -> float:
    if not isinstance(cap, Real) or not 0 < cap < math.inf:
        raise Error(f"a soft cap is a positive number or None, not {cap!r}")
    return float(cap)


@op
def soft_cap(x: Operand, cap: float | None) -> Tensor:
    """Compute `cap * tanh(x / cap)`. If `cap` is None, return `x` unchanged."""
    if cap is None:
        return tensor(x)
    x, cap = floats(x), checked_cap(cap)
    return (cap * tanh(x.astype(float32) / cap)).astype(x.dtype)


def _minus_max(x: Tensor, axis: int) -> Tensor:
    wide = x.astype(float32)
    return wide - wide.max(axis, keepdims=True)


@op
def softmax(x: Operand, axis: int = -1) -> Tensor:
    """Compute `exp(x) / sum(exp(x))` along `axis`, in float32 and without overflow."""
    x = floats(x)
    exponentials = exp(_minus_max(x, axis))
    return (exponentials / exponentials.sum(axis, keepdims=True)).astype(x.dtype)


@op
def log_softmax(x: Operand, axis: int = -1) -> Tensor:
    """Compute the logarithm of `softmax`, without underflow."""
    x = floats(x)
    shifted = _minus_max(x, axis)
    return (shifted - log(exp(shifted).sum(axis, keepdims=True))).astype(x.dtype)
