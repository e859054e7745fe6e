"""The arithmetic of each kind of layer. All of it is float32, on one device's heads or channels.

`step` advances the state by one token. It takes any leading axes, so it also serves a batch of sequences.
`block` advances it by the first `count` tokens of one sequence, with no loop.
"""

from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from nxgraph.graph.tensor import Tensor
from nxgraph.nn.activations import activation_op
from nxgraph.ops import indexing
from nxgraph.ops.contraction import einsum
from nxgraph.ops.elementwise import exp, maximum, rsqrt, where
from nxgraph.ops.linalg import solve_triangular
from nxgraph.ops.shapes import arange, concatenate, pad, repeat, stack
from nxgraph.util.arithmetic import ceil_div

NORM_EPS = 1e-6
_LEAST_DECAY = -200  # Its exponential is 0 already, and an infinity would make NaN in a product.


@dataclass(frozen=True)
class Previous:
    """`cache.previous`."""

    count: int


@dataclass(frozen=True)
class Scan:
    """`cache.scan`. Its arithmetic is the user's."""


@dataclass(frozen=True)
class Convolution:
    """The state is the last inputs, [size - 1, channels], and `weight` is [size, channels]."""

    activation: str | None
    num_inputs: ClassVar = 1  # Other operands have no axis of tokens.
    like: ClassVar = 0  # the input whose shape and type the output has

    def combine(self, window: list[Tensor], weight: Tensor, bias: Tensor | None = None) -> Tensor:
        """The output for these inputs, oldest first."""
        y = window[-1] * weight[-1]
        for n, x in enumerate(window[:-1]):
            y = y + x * weight[n]
        y = y if bias is None else y + bias
        return activation_op(y, self.activation) if self.activation else y

    def step(self, state: Tensor, x: Tensor, weight: Tensor, *bias: Tensor) -> tuple[Tensor, Tensor]:
        window = [*(state[..., n, :] for n in range(len(weight) - 1)), x]
        return self.combine(window, weight, *bias), stack(window[1:], -2)

    def block(
        self, state: Tensor, count: Tensor, x: Tensor, weight: Tensor, *bias: Tensor
    ) -> tuple[Tensor, Tensor]:
        inputs = concatenate([state, x])
        y = self.combine([inputs[n : n + len(x)] for n in range(len(weight))], weight, *bias)
        return y, indexing.gather(inputs, count + arange(len(state)), 0)


@dataclass(frozen=True)
class LinearAttention:
    """The state is a matrix for each head, [heads, key width, value width].

    Each token decays its rows by `exp(decay)`, adds the outer product of `k` and `beta * v`, and reads it
    with `q`. With `delta`, what the state already holds for `k` is first subtracted from `v`. Without it,
    this is Mamba2. `decay` is [..., heads, 1] or [..., heads, key width].
    """

    delta: bool
    normalize: bool  # whether `q` and `k` are scaled to length 1
    scale: float
    num_inputs: ClassVar = 5
    like: ClassVar = 2

    def _per_head(self, q: Tensor, k: Tensor, heads: int) -> tuple[Tensor, Tensor]:
        if self.normalize:
            q, k = (x * rsqrt((x * x).sum(-1, keepdims=True) + NORM_EPS) for x in (q, k))
        q, k = (repeat(x, heads // x.shape[-2], -2) for x in (q * self.scale, k))
        return q, k

    def step(
        self, state: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        q, k = self._per_head(q, k, v.shape[-2])
        state = state * exp(decay)[..., None]
        if self.delta:
            v = v - (state * k[..., None]).sum(-2)
        state = state + k[..., None] * (beta[..., None] * v)[..., None, :]
        return (state * q[..., None]).sum(-2), state

    def block(
        self, state: Tensor, count: Tensor, q: Tensor, k: Tensor, v: Tensor, decay: Tensor, beta: Tensor
    ) -> tuple[Tensor, Tensor]:
        """The chunked form: matrix products within each chunk of tokens, and the state between chunks."""
        (tokens, heads, width), by_channel = v.shape, decay.shape[-1] > 1
        size = min(tokens, 16 if by_channel else 64)
        chunks, is_real = ceil_div(tokens, size), (arange(tokens) < count)[:, None, None]

        def chunked(x: Tensor) -> Tensor:
            """[chunks, heads, size, width]. Padding is zeros, which leave the state as it is."""
            x = pad(where(is_real, x, 0), [(0, chunks * size - tokens), (0, 0), (0, 0)])
            return x.reshape(chunks, size, heads, -1).swapaxes(1, 2)

        inputs = (*self._per_head(q, k, heads), v, maximum(decay, _LEAST_DECAY), beta[..., None])
        q, k, v, decay, beta = map(chunked, inputs)
        is_before = arange(size) < arange(size)[:, None]
        is_seen = ~is_before.T
        # Each span of decays is summed on its own, as a difference of two long sums would lose its digits.
        spans = where(is_before[..., None], decay[..., None, :], 0)
        kept = exp(einsum("tr,nhrsd->nhtsd", is_seen.astype(v.dtype), spans))  # from token s to token t
        from_start = exp(einsum("tr,nhrd->nhtd", is_seen.astype(v.dtype), decay))

        def scores(x: Tensor) -> Tensor:
            if by_channel:
                return (x[..., None, :] * k[:, :, None] * kept).sum(-1)
            return x @ k.swapaxes(2, 3) * kept[..., 0]

        v = beta * v
        if self.delta:
            both, overlaps = (
                concatenate([v, beta * k * from_start], -1),
                where(is_before, beta * scores(k), 0),
            )
            solved = solve_triangular(overlaps, both, lower=True, unit_diagonal=True)
            v, readers = solved[..., :width], solved[..., width:]
        within, queries = where(is_seen, scores(q), 0), q * from_start
        keys, outputs = (k * kept[:, :, -1]).swapaxes(2, 3), []
        for n in range(chunks):
            new = v[n] - readers[n] @ state if self.delta else v[n]
            outputs.append(queries[n] @ state + within[n] @ new)
            state = state * from_start[n, :, -1, :, None] + keys[n] @ new
        return concatenate(outputs, 1).swapaxes(0, 1)[:tokens], state


BuiltIn: TypeAlias = Convolution | LinearAttention
Kind: TypeAlias = Previous | Scan | BuiltIn
