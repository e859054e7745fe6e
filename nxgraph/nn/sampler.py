"""Choosing the next token in the graph. Sampling parameters and noise are inputs."""

import math

import numpy as np

from nxgraph.graph.composite import composite
from nxgraph.graph.dtypes import Array, float32, int32
from nxgraph.graph.tensor import Tensor
from nxgraph.nn.attention import MASKED
from nxgraph.ops import collectives
from nxgraph.ops.elementwise import exp, isfinite, log, maximum, minimum, where
from nxgraph.ops.shapes import arange, full, pad

SEEN, BANNED = 1, 2  # the values of a token mask
NOT_FINITE = -1  # in place of a token
MAX_MARGIN = 16.0


def block_size(vocab_size: int) -> int:
    """A draw picks one of this many blocks of the vocabulary, then one of this many ids in the block."""
    return math.isqrt(vocab_size - 1) + 1


def first_max(x: Tensor) -> Tensor:
    return where(x == x.max(-1, keepdims=True), arange(x.shape[-1]), x.shape[-1] - 1).min(-1)


def penalize(logits: Tensor, mask: Tensor, penalty: Tensor) -> Tensor:
    penalized = where(logits < 0, logits * penalty[:, None], logits / penalty[:, None])
    return where(mask == BANNED, MASKED, where(mask == SEEN, penalized, logits))


def _cutoff(gaps: Tensor, weights: Tensor | float, quota: Tensor) -> Tensor:
    """Return the greatest float t such that the `weights` of the gaps below t sum to less than `quota`.

    A token's gap is the distance from its logit to the highest one. Top-k and top-p keep the gaps up to t.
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


def _races(logits: Tensor, params: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Draw a token for each row. Return it, and the speeds of the blocks and of the ids in the best block.

    `params` is [rows, 4]: temperature, top-k, top-p, min-p. `noise` is [rows, 2, block size], exponential.
    The entry with the greatest mass / noise wins with a probability in proportion to its mass. Unlike a
    search of the cumulative sum, this rarely picks another token when the logits are rounded differently.
    """
    (rows, vocab_size), size = logits.shape, noise.shape[-1]
    temperature, top_k, top_p, min_p = (params[:, n : n + 1] for n in range(4))
    gaps = logits.max(-1, keepdims=True) - maximum(logits, MASKED / 2)
    mass = exp(-gaps / where(temperature > 0, temperature, 1))
    mass = where((logits > MASKED) & ((top_k == 0) | (gaps <= _cutoff(gaps, 1.0, top_k))), mass, 0)
    mass = where((top_p >= 1) | (gaps <= _cutoff(gaps, mass, top_p * mass.sum(-1, keepdims=True))), mass, 0)
    mass = where(mass >= min_p, mass, 0)
    blocks = pad(mass, [(0, 0), (0, size * size - vocab_size)]).reshape(rows, size, size)
    block = first_max(of_blocks := blocks.sum(-1) / noise[:, 0])
    of_ids = where((arange(size) == block[:, None])[..., None], blocks, 0).sum(1) / noise[:, 1]
    within = first_max(of_ids)
    return where(temperature[:, 0] > 0, block * size + within, first_max(logits)), of_blocks, of_ids


def _choose(
    logits: Tensor,
    mask: Tensor,
    penalty: Tensor,
    params: Tensor | None = None,
    noise: Tensor | None = None,
) -> Tensor:
    adjusted = penalize(logits, mask, penalty)
    tokens = first_max(adjusted) if params is None or noise is None else _races(adjusted, params, noise)[0]
    faults = (~isfinite(logits)).astype(float32).max(-1)
    return where(faults > 0, NOT_FINITE, tokens).astype(int32)


choose_op = composite(_choose)


def _runner_up(x: Tensor) -> Tensor:
    return where(arange(x.shape[-1]) == first_max(x)[:, None], MASKED, x).max(-1)


@composite
def choose_with_margins(
    logits: Tensor, mask: Tensor, penalty: Tensor, params: Tensor, noise: Tensor
) -> tuple[Tensor, Tensor]:
    """Choose tokens, and measure by how much the logits would have to change for others to win."""
    adjusted, temperature = penalize(logits, mask, penalty), params[:, 0]
    leads = [log(x.max(-1) / maximum(_runner_up(x), 0)) for x in _races(adjusted, params, noise)[1:]]
    margins = where(temperature > 0, temperature * minimum(*leads), adjusted.max(-1) - _runner_up(adjusted))
    return _choose(logits, mask, penalty, params, noise), minimum(margins, MAX_MARGIN)


def choose(
    logits: Tensor, mask: Tensor, penalty: Tensor, params: Tensor | None = None, noise: Tensor | None = None
) -> Tensor:
    """Choose each row's token, greedily without `params`. A row with NaN or an infinity gets NOT_FINITE."""
    if logits.sharding and params is None:
        return _choose(logits, mask, penalty)  # The devices exchange their best tokens, not their logits.
    return choose_op(collectives.replicate(logits), mask, penalty, params, noise)


def log_softmax(logits: Array) -> Array:
    """The log-probabilities of logits that have come back to the host."""
    shifted = logits - logits.max(-1, keepdims=True)
    result: Array = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return result


def token_logprobs(logits: Array, tokens: list[int]) -> list[float]:
    """`log_softmax(logits)[tokens]`, with one temporary array in place of three."""
    shifted = logits - logits.max()
    own = shifted[tokens]
    result: list[float] = (own - np.log(np.exp(shifted, out=shifted).sum())).tolist()
    return result


def logprobs_with_top(logits: Array, token: int, count: int) -> tuple[float, dict[int, float]]:
    """The log-probability of a token, and those of the `count` likeliest."""
    best = likeliest(logits, count).tolist()
    own, *others = token_logprobs(logits, [token, *best])
    return own, dict(zip(best, others, strict=True))


def likeliest(logits: Array, count: int) -> Array:
    """The ids of the `count` greatest logits, greatest first. Of equal logits, the lower id comes first."""
    if not (count := min(count, len(logits))):
        return np.zeros(0, np.intp)
    # Each of `count` parts has a logit that reaches the floor, so only those that reach it need sorting.
    floor = logits[: len(logits) // count * count].reshape(count, -1).max(1).min()
    ids = np.flatnonzero(logits >= floor)
    return ids[np.argsort(-logits[ids], kind="stable")[:count]]
