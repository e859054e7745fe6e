"""Layers whose output depends on a sequence's earlier tokens through state other than keys and values."""

from nxgraph.errors import Error
from nxgraph.graph.dtypes import float32
from nxgraph.graph.tensor import Operand, Tensor
from nxgraph.graph.trace import op
from nxgraph.nn.activations import floats
from nxgraph.nn.cache import Cache
from nxgraph.nn.parameters import Parameters, parameter
from nxgraph.util.validation import whole_number


@op
def causal_conv(
    w: Parameters, x: Operand, cache: Cache, *, size: int, bias: bool = False
) -> tuple[Tensor, Cache]:
    """Convolve each channel of `x`, which is [tokens, channels], over its sequence's last `size` tokens.

    `w["weight"]` is [channels, 1, size], as in a depthwise `torch.nn.Conv1d`. Sums are taken in float32.
    """
    x, size = floats(x), whole_number("a convolution's size", size, 1)
    if x.ndim != 2:
        raise Error(f"causal_conv takes [tokens, channels], not {x}")
    channels, sharding = x.shape[1], x.sharding if x.sharding and x.sharding.axis == 1 else None
    weight = parameter(w, "weight", (channels, 1, size), sharding, float32, "normal")[:, 0]
    y = x.astype(float32) * weight[:, -1]
    if size > 1:
        earlier, cache = cache.previous(x, size - 1)
        for n in range(size - 1):
            y = y + earlier[:, n].astype(float32) * weight[:, n]
    if bias:
        y = y + parameter(w, "bias", (channels,), sharding, float32, "zeros")
    return y.astype(x.dtype), cache
