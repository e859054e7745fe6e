"""Choosing a token on the host, for a request that has logits processors."""

from array import array
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from nxgraph.engine.request import Request
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.nn.sampler import block_size

_CERTAIN = 1e30  # This stands for a logit of infinity, and leaves room for penalties.
# The ids that each request's processors have seen, so that a step converts only the new ones.
_seen: "WeakKeyDictionary[Request, tuple[int, array[int]]]" = WeakKeyDictionary()


class NoTokenAllowed(Error):
    """A request's settings ban every token."""


@dataclass(frozen=True)
class UserProcessor:
    """The `logits_processor` setting. It may keep state, so it never runs for draft tokens."""

    function: Callable[[list[int], Array], Any]

    def __call__(self, tokens: Array, logits: Array) -> Array:
        try:
            returned = self.function(tokens.tolist(), logits)
            result = np.asarray(returned)
        except BaseException as error:  # Even a SystemExit must fail only this request.
            raise Error(f"logits_processor raised {type(error).__name__}: {error}") from error
        if result.shape != logits.shape or result.dtype.kind not in "fiu":
            found = f"{result.dtype} of shape {result.shape}" if result.ndim else f"{returned!r:.80}"
            raise Error(f"logits_processor must return numbers of shape {logits.shape}, not {found}")
        copy: Array = np.minimum(result, _CERTAIN, dtype=np.float32)  # The function may keep its array.
        if np.isnan(copy.max()):
            raise Error(f"logits_processor returned NaN at position {len(tokens)}")
        return copy


def choose(request: Request, logits: Array) -> int:
    """The request's next token. It uses the same draws as the in-graph sampler, in the same way."""
    tokens, logits = _known_tokens(request), _constrained(request, np.array(logits, np.float32))
    with np.errstate(all="ignore"):
        for process in request.params.processors:
            _require_a_token(request, logits)
            logits = process(tokens, logits)
            if isinstance(process, UserProcessor):  # It may have raised a forbidden token again.
                logits = _constrained(request, logits)
    _require_a_token(request, logits)
    if not request.params.temperature:
        return int(logits.argmax())
    size = block_size(len(logits))
    draws = request.noise(len(request.tokens), len(logits))
    blocks = np.zeros((size, size), np.float32)
    np.exp(logits - logits.max(), out=blocks.reshape(-1)[: len(logits)])
    block = (blocks.sum(1) / draws[:size]).argmax()
    return int(block * size + (blocks[block] / draws[size:]).argmax())


def _known_tokens(request: Request) -> Array:
    """`known_prompt + new_tokens`."""
    count, ids = _seen.get(request) or (request.prompt_length, array("q", request.known_prompt))
    ids.extend(request.tokens[count:])
    _seen[request] = len(request.tokens), ids
    return np.array(ids)


def _constrained(request: Request, logits: Array) -> Array:
    if request.constraint:
        np.putmask(logits, request.constraint.forbidden(()), -np.inf)
    return logits


def _require_a_token(request: Request, logits: Array) -> None:
    if not np.isfinite(logits.max()):
        raise NoTokenAllowed(f"the generation settings allow no token at position {len(request.tokens)}")
