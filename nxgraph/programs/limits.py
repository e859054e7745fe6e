"""How much a loaded model takes on at once. Defaults never depend on free memory, as they shape programs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from nxgraph.backends.protocol import Bucketing
from nxgraph.errors import Error
from nxgraph.util.validation import whole_number

MAX_LENGTH = 2**22
MAX_BATCH = 1024
MAX_KV_TOKENS = 2**26
_POOL_BYTES = 4 * 2**30  # on each device, unless one sequence needs more
_MODEST_LENGTH = 4096


@dataclass(frozen=True)
class Limits:
    max_length: int
    max_batch: int
    kv_tokens: int
    buckets: tuple[int, ...] | None

    @staticmethod
    def resolve(
        context: int | None,
        optional_context: int,
        *,
        token_bytes: int,
        bucketing: Bucketing,
        max_length: int | None = None,
        max_batch: int | None = None,
        buckets: Sequence[int] | None = None,
        kv_tokens: int | None = None,
    ) -> Limits:
        """`context` is the model's own limit, if it has one. `max_length` may reach `optional_context`.

        `token_bytes` is the size of one token in the KV cache.
        """
        ahead_of_time = bucketing is Bucketing.AHEAD_OF_TIME
        if buckets is not None:
            if not isinstance(buckets, Sequence) or not buckets:
                raise Error(f"buckets is a list of sequence lengths, not {buckets!r}")
            buckets = tuple(whole_number("a bucket", length, 1, MAX_LENGTH) for length in buckets)
        if kv_tokens is not None:
            kv_tokens = whole_number("kv_tokens", kv_tokens, 1, MAX_KV_TOKENS)
        if max_length is None:
            max_length = min(context or _MODEST_LENGTH, kv_tokens or MAX_LENGTH, MAX_LENGTH)
            if ahead_of_time:  # every step pays for its bucket's whole length
                max_length = min(max_length, max(buckets or [_MODEST_LENGTH]))
        max_length = whole_number("max_length", max_length, 1, MAX_LENGTH)
        if context and max_length > (context := max(context, optional_context)):
            raise Error(f"max_length={max_length} is more than the model's limit of {context} tokens")
        if kv_tokens and kv_tokens < max_length:
            raise Error(f"kv_tokens={kv_tokens} cannot hold one sequence of max_length={max_length}")
        max_batch = (8 if ahead_of_time else 32) if max_batch is None else max_batch
        max_batch = whole_number("max_batch", max_batch, 1, MAX_BATCH)
        affordable = min(max_batch * max_length, _POOL_BYTES // max(token_bytes, 1), MAX_KV_TOKENS)
        return Limits(max_length, max_batch, kv_tokens or max(max_length, affordable), buckets)
