"""The results of generating, as plain data."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from nxgraph.graph.dtypes import Array


@dataclass(frozen=True)
class Timing:
    """Seconds from a request's submission until it first ran, until its first token, and until its end.

    Each is None if that has not happened.
    """

    queued: float | None = None
    first_token: float | None = None
    total: float | None = None


@dataclass(frozen=True)
class Completion:
    """The result of generating for one prompt.

    `tokens` are the new ids, a final EOS included. `text` has neither special tokens nor the stop string.
    `finish_reason` is None only in the `Generation.partial()` of a request that has not finished.

    `message` is the answer as a chat message, with a "role" and a "content", and with "reasoning_content"
    and "tool_calls" if there are any. `cached_tokens` of the `prompt_tokens` came from the KV cache.

    With `logprobs=n`, `logprobs` holds each token's log-probability under the model itself, before any
    setting applies, and `top_logprobs` the n likeliest ids at each step. `token_texts` then holds the text
    that each token adds, and `top_token_texts` the text of each id in `top_logprobs`. `prompt_logprobs` and
    `prompt_top_logprobs` have an entry for each token of the prompt after the first.

    Two completions are equal if their tokens, text, finish reason and log-probabilities are.
    """

    tokens: list[int]
    text: str
    finish_reason: Literal["stop", "length"] | None
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    token_texts: list[str] | None = field(default=None, repr=False, compare=False)
    top_token_texts: dict[int, str] | None = field(default=None, repr=False, compare=False)
    _: KW_ONLY
    message: dict[str, Any] = field(default_factory=dict, repr=False, compare=False)
    prompt_tokens: int = field(default=0, repr=False, compare=False)
    cached_tokens: int = field(default=0, repr=False, compare=False)
    timing: Timing = field(default=Timing(), repr=False, compare=False)
    taps: dict[str, Array] | None = field(default=None, repr=False, compare=False)
    prompt_logprobs: list[float] | None = field(default=None, repr=False)
    prompt_top_logprobs: list[dict[int, float]] | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        if not vars(self).get("message"):
            vars(self)["message"] = {"role": "assistant", "content": self.text}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self.__post_init__()  # Release 0.1's pickles have no message.

    def _repr_html_(self) -> str:
        from nxgraph.display.completion import html

        return html(self)

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Delta:
    """What a completion has gained since the last delta. Its fields are named as `Completion`'s are.

    `content` and `reasoning` add to the message's "content" and "reasoning_content". Text may come later
    than its tokens, while it could still be the start of a character, a stop string or a tool call.
    """

    text: str
    content: str
    reasoning: str
    tokens: list[int]
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    token_texts: list[str] | None = None
    top_token_texts: dict[int, str] | None = None
