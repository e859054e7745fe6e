"""How much work a loaded model takes on at once.

The limits decide the shapes of programs, so their defaults never depend on free memory.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, TypedDict, Unpack

from nxgraph.backends.protocol import Bucketing
from nxgraph.errors import Error
from nxgraph.util import keywords
from nxgraph.util.keywords import Keyword
from nxgraph.util.validation import count_up_to, whole_number

MAX_LENGTH = 2**22
MAX_BATCH = 1024
MAX_KV_TOKENS = 2**26
# A score function pays for every key of its bucket, so the lengths of its model's buckets go up by twos.
SCORED_LENGTHS = tuple(2**n for n in range(7, MAX_LENGTH.bit_length()))
_DEFAULT_CACHE_BYTES = 4 * 2**30  # per device, unless one sequence needs more
_DEFAULT_LENGTH = 4096


def _bucket_lengths(name: str, value: Any) -> tuple[int, ...]:
    if not isinstance(value, Sequence) or isinstance(value, str | bytes) or not value:
        raise Error(f"{name} is a list of sequence lengths, not {value!r:.80}")
    return tuple(whole_number("a bucket", length, 1, MAX_LENGTH) for length in value)


class LimitOptions(TypedDict, total=False):
    """The limits that a user may ask for."""

    max_length: Annotated[
        int | None, Keyword("The most tokens per sequence, prompt included.", count_up_to(MAX_LENGTH))
    ]
    max_batch: Annotated[int | None, Keyword("The most requests that run at once.", count_up_to(MAX_BATCH))]
    buckets: Annotated[
        Sequence[int] | None, Keyword("The sequence lengths that programs are compiled for.", _bucket_lengths)
    ]
    kv_tokens: Annotated[
        int | None, Keyword("The KV cache's capacity, shared by all requests.", count_up_to(MAX_KV_TOKENS))
    ]


@dataclass(frozen=True)
class Limits:
    """The limits in force, with the defaults filled in."""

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
        **options: Unpack[LimitOptions],
    ) -> "Limits":
        """`context` is the model's own limit, if it has one. A user may ask for up to `optional_context`.

        `token_bytes` is the size of the KV cache per token.
        """
        keywords.require_known(LimitOptions, options, "unknown limit")
        asked = keywords.checked(LimitOptions, options)
        max_length, kv_tokens, buckets = asked["max_length"], asked["kv_tokens"], asked["buckets"]
        ahead_of_time = bucketing is Bucketing.AHEAD_OF_TIME
        if max_length is None:
            max_length = min(context or _DEFAULT_LENGTH, kv_tokens or MAX_LENGTH, MAX_LENGTH)
            if ahead_of_time:  # Every step pays for its bucket's whole length.
                max_length = min(max_length, max(buckets or [_DEFAULT_LENGTH]))
        if context and max_length > (context := max(context, optional_context)):
            raise Error(f"max_length={max_length} is more than the model's limit of {context} tokens")
        if kv_tokens and kv_tokens < max_length:
            raise Error(f"kv_tokens={kv_tokens} cannot hold one sequence of max_length={max_length}")
        max_batch = asked["max_batch"] or (8 if ahead_of_time else 32)
        affordable = min(max_batch * max_length, _DEFAULT_CACHE_BYTES // max(token_bytes, 1), MAX_KV_TOKENS)
        kv_tokens = kv_tokens or max(max_length, affordable)
        return Limits(max_length, max_batch, kv_tokens, tuple(buckets) if buckets else None)
