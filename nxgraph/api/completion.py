"""The result of generating, as plain data."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Completion:
    """The result of generating for one prompt.

    `tokens` are the new ids, a final EOS included. `text` has neither special tokens nor the stop string.

    With `logprobs=n`, `logprobs` holds each token's log-probability under the model itself, before any
    setting applies, and `top_logprobs` the n likeliest ids at each step. `token_texts` then holds the text
    that each token adds, and `top_token_texts` the text of each id in `top_logprobs`.
    """

    tokens: list[int]
    text: str
    finish_reason: Literal["stop", "length"]
    logprobs: list[float] | None = None
    top_logprobs: list[dict[int, float]] | None = None
    token_texts: list[str] | None = field(default=None, repr=False, compare=False)
    top_token_texts: dict[int, str] | None = field(default=None, repr=False, compare=False)

    def _repr_html_(self) -> str:
        from nxgraph.display.completion import html

        return html(self)

    def __str__(self) -> str:
        return self.text
