"""How a pool holds a token's keys and values, for each `kv_dtype`."""

import math
from typing import NamedTuple

import numpy as np

from nxgraph.graph import primitives
from nxgraph.graph.dtypes import Array, DType, float16, float32, int8, int32, uint16
from nxgraph.graph.tensor import Tensor, tensor
from nxgraph.ops import indexing
from nxgraph.ops.contraction import einsum
from nxgraph.ops.elementwise import clip, isfinite, where
from nxgraph.ops.shapes import concatenate

# An int8 scale is one byte, so that it can lie in the pool. It is a float with 5 bits of exponent and 3 of
# mantissa. The last code is for a key or value that is too large or not finite.
_CODES = np.arange(255)
_SCALES = np.append((1 + _CODES % 8 / 8) * 2.0 ** (_CODES // 8 - 18), np.nan).astype(float32)
_FLOAT16_OVERFLOW = 65520


def stored_width(width: int, dtype: DType) -> int:
    """The elements that one head of a token takes, if its key and value together have this width."""
    return width + 2 if dtype == int8 else width


class KVFormat(NamedTuple):
    """One layer's entries, [..., heads, stored width]: a key, for int8 the two scales, and then a value.

    In a `latent` the value is also the end of the key, and `key_width` counts only the channels before it.
    """

    dtype: DType
    compute: DType
    heads: int
    key_width: int
    value_width: int
    latent: bool = False

    def encode(self, k: Tensor, v: Tensor | None, pool_dtype: DType) -> Tensor:
        """A latent has no `v`. A pool of uint16 holds the bits of 16-bit floats."""
        if v is None:
            k, v = k[..., : self.key_width], k[..., self.key_width :]
        if self.dtype == int8:
            (k, key_code), (v, value_code) = _quantize(_hadamard(k)), _quantize(v.astype(float32))
            return concatenate([k, key_code, value_code, v], -1)
        entries = concatenate([k, v], -1)
        # An overflow becomes NaN. As an infinity it could go unnoticed, by giving its token a weight of 0.
        if self.dtype == float16 != self.compute:
            entries = where(abs(entries.astype(float32)) < _FLOAT16_OVERFLOW, entries, math.nan)
        entries = entries.astype(self.dtype)
        return Tensor(primitives.bitcast(entries.node, uint16)) if pool_dtype == uint16 else entries

    def decode(self, entries: Tensor) -> tuple[Tensor, Tensor]:
        """The keys and the values. Multiply these keys only with the result of `queries`."""
        cut = self.key_width
        if self.dtype == int8:
            scales = indexing.gather(tensor(_SCALES), entries[..., cut : cut + 2].astype(int32) + 128, 0)
            keys, values = entries[..., :cut] * scales[..., :1], entries[..., cut + 2 :] * scales[..., 1:]
            keys = concatenate([keys, values], -1) if self.latent else keys
            return keys.astype(self.compute), values.astype(self.compute)
        if entries.dtype == uint16:
            entries = Tensor(primitives.bitcast(entries.node, self.dtype))
        entries = entries.astype(self.compute)
        return entries if self.latent else entries[..., :cut], entries[..., cut:]

    def queries(self, q: Tensor) -> Tensor:
        if self.dtype != int8:
            return q
        if not self.latent:
            return _hadamard(q).astype(q.dtype)
        cut = self.key_width
        return concatenate([_hadamard(q[..., :cut]).astype(q.dtype), q[..., cut:]], -1)


def _hadamard(x: Tensor) -> Tensor:
    """Rotate the last axis, in blocks of the largest power of two that divides it. The result is float32.

    A few channels of a key are much larger than the rest, and would set its scale. Rotating spreads them over
    all channels, and leaves the product with a rotated query as it was.
    """
    block = x.shape[-1] & -x.shape[-1]
    matrix: Array = np.ones((1, 1))
    while len(matrix) < block:
        matrix = np.kron([[1, 1], [1, -1]], matrix)
    blocks = x.astype(float32).reshape(math.prod(x.shape) // block, block)
    return einsum("nk,kj->nj", blocks, matrix / math.sqrt(block)).reshape(x.shape)


def _quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """Round the last axis to int8, at the least scale at which it fits. Returns that scale's code too."""
    largest = where(isfinite(x), abs(x), 3e38).max(-1, keepdims=True)
    code = (largest > 127 * _SCALES[:-1]).astype(int32).sum(-1, keepdims=True)
    scaled = clip(x * indexing.gather(tensor(1 / _SCALES), code, 0), -127, 127)
    return ((scaled + 128.5).astype(int32) - 128).astype(int8), (code - 128).astype(int8)
