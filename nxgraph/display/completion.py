"""A completion: its tokens, coloured by probability."""

import math
from collections.abc import Iterator

from markupsafe import Markup

from nxgraph.api.completion import Completion
from nxgraph.display.markup import (
    BLUE,
    ORANGE,
    card,
    code,
    counted,
    faded,
    legend,
    note,
    passage,
    shortened,
    tag,
)

MOST_TOKENS, _MOST_LETTERS, _MOST_ALTERNATIVES = 2000, 50_000, 5


def html(completion: Completion) -> str:
    tokens, logprobs = completion.tokens, completion.logprobs
    ending = "stopped" if completion.finish_reason == "stop" else "cut off at its length limit"
    summary = f"{counted(len(tokens), 'token')}, {ending}"
    if not logprobs:
        text = completion.text or " ".join(map(str, tokens))
        return card("Completion", summary, passage(shortened(text, _MOST_LETTERS)))
    spans = [_span(completion, group, text) for group, text in _token_groups(completion)]
    scale = legend((_colour(p), f"{p:.0%}") for p in (1, 0.75, 0.5, 0.25, 0.01))
    rest = len(tokens) - MOST_TOKENS
    return card(
        "Completion",
        f"{summary}, mean log-probability {sum(logprobs) / len(logprobs):.2f}",
        passage(*spans),
        note(f"{rest:,} more are in ", code(".tokens"), ".") if rest > 0 else "",
        scale,
        note("The model's probability for each token. Point at one to see it and the alternatives."),
    )


def _token_groups(completion: Completion) -> Iterator[tuple[range, str]]:
    """Yield each token's positions and text. Tokens that share a character are yielded as one."""
    texts = (completion.token_texts or [f"{token} " for token in completion.tokens])[:MOST_TOKENS]
    start = 0
    for end, text in enumerate(texts, 1):
        if text or end == len(texts):
            yield range(start, end), text
            start = end


def _span(completion: Completion, group: range, text: str) -> Markup:
    assert completion.logprobs
    probability = math.exp(sum(completion.logprobs[n] for n in group))
    alternatives = completion.top_logprobs[group.start] if completion.top_logprobs else {}
    texts = completion.top_token_texts or {}
    lines = [f"{probability:.1%}  {text!r}"] + [
        f"{math.exp(logprob):.1%}  {texts.get(token, token)!r}"
        for token, logprob in list(alternatives.items())[:_MOST_ALTERNATIVES]
        if token != completion.tokens[group.start]
    ]
    return tag("span", text, title="\n".join(lines), style=f"background-color:{_colour(probability)}")


def _colour(probability: float) -> str:
    """Likely tokens are blue and unlikely ones orange, which colour-blind readers can tell apart."""
    strength = min(1.0, abs(2 * probability - 1))
    return faded(BLUE if probability >= 0.5 else ORANGE, 0.08 + 0.43 * strength)
