"""Choosing the next token in the graph. Settings and random draws are inputs, one row for each choice."""

import math

from nxgraph.graph.composite import composite
from nxgraph.graph.dtypes import float32, int32
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.attention import MASKED
from nxgraph.ops import collectives
from nxgraph.ops.elementwise import exp, isfinite, maximum, where
from nxgraph.ops.shapes import arange, full, pad

SEEN, BANNED = 1, 2  # marks on the vocabulary
NOT_FINITE = -1  # in place of a token


def side(vocabulary: int) -> int:
    """A draw picks one of this many blocks of the vocabulary, then one of this many ids in the block."""
    return math.isqrt(vocabulary - 1) + 1


def _first_max(x: Tensor) -> Tensor:
    return where(x == x.max(-1, keepdims=True), arange(x.shape[-1]), x.shape[-1] - 1).min(-1)


def _penalize(logits: Tensor, marks: Tensor, penalty: Tensor) -> Tensor:
    penalized = where(logits < 0, logits * penalty[:, None], logits / penalty[:, None])
    return where(marks == BANNED, MASKED, where(marks == SEEN, penalized, logits))


def _cutoff(gaps: Tensor, weights: Tensor | float, quota: Tensor) -> Tensor:
    """The greatest float t such that the gaps below t weigh less than `quota`.

    Neuron cannot sort, so this finds t's exponent and then its mantissa, bit by bit and exactly.
    """

    def raised(cutoff: Tensor, candidate: Tensor) -> Tensor:
        return where(where(gaps < candidate, weights, 0.0).sum(-1, keepdims=True) < quota, candidate, cutoff)

    cutoff = full(quota.shape, 2.0**-64)
    for exponent in (64, 32, 16, 8, 4, 2, 1):
        cutoff = raised(cutoff, cutoff * 2.0**exponent)
    unit = cutoff
    for bit in range(1, 24):
        cutoff = raised(cutoff, cutoff + unit * 2.0**-bit)
    return cutoff


def _sample(logits: Tensor, settings: Tensor, waits: Tensor) -> Tensor:
    """`settings` is [rows, 4]: temperature, top-k, top-p, min-p. `waits` is [rows, 2, side], exponential.

    The entry with the greatest mass / wait wins with a probability in proportion to its mass. Unlike a
    search of the cumulative sum, this rarely changes its mind when the logits are rounded differently.
    """
    (rows, vocabulary), size = logits.shape, waits.shape[-1]
    temperature, top_k, top_p, min_p = (settings[:, n : n + 1] for n in range(4))
    gaps = logits.max(-1, keepdims=True) - maximum(logits, MASKED / 2)
    mass = exp(-gaps / where(temperature > 0, temperature, 1))
    mass = where((logits > MASKED) & ((top_k == 0) | (gaps <= _cutoff(gaps, 1.0, top_k))), mass, 0)
    mass = where((top_p >= 1) | (gaps <= _cutoff(gaps, mass, top_p * mass.sum(-1, keepdims=True))), mass, 0)
    mass = where(mass >= min_p, mass, 0)
    blocks = pad(mass, [(0, 0), (0, size * size - vocabulary)]).reshape(rows, size, size)
    block = _first_max(blocks.sum(-1) / waits[:, 0])
    within = _first_max(where((arange(size) == block[:, None])[..., None], blocks, 0).sum(1) / waits[:, 1])
    return where(temperature[:, 0] > 0, block * size + within, _first_max(logits))


def _choose(
    logits: Tensor,
    marks: Tensor,
    penalty: Tensor,
    settings: Tensor | None = None,
    waits: Tensor | None = None,
) -> Tensor:
    adjusted = _penalize(logits, marks, penalty)
    tokens = _first_max(adjusted) if settings is None or waits is None else _sample(adjusted, settings, waits)
    faults = (~isfinite(logits)).astype(float32).max(-1)
    return where(faults > 0, NOT_FINITE, tokens).astype(int32)


_replaceable_choose = composite(_choose)


def choose(logits: Tensor, marks: Tensor, penalty: Tensor, *randomness: Tensor) -> Tensor:
    """A token for each row, or NOT_FINITE if its logits are not. Greedy without `_sample`'s last operands."""
    if logits.sharding and not randomness:
        return _choose(logits, marks, penalty)  # the devices exchange their best, not their logits
    return _replaceable_choose(collectives.replicate(logits), marks, penalty, *randomness)
