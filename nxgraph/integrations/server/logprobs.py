"""Log-probabilities in the forms of the two endpoints."""

import math
from collections.abc import Iterator, Sequence

from nxgraph.api.completion import Completion, Delta
from nxgraph.integrations.server.job import Json


def _finite(logprob: float) -> float:
    """JSON has no infinity, so an impossible token gets the number that OpenAI gives it."""
    return logprob if math.isfinite(logprob) else -9999.0


def _rows(scored: Completion | Delta) -> Iterator[tuple[str, float, list[tuple[str, float]]]]:
    """Each token's text, log-probability and alternatives. It has the same text among its alternatives."""
    names = scored.top_token_texts or {}
    columns = scored.tokens, scored.token_texts or (), scored.logprobs or (), scored.top_logprobs or ()
    for token, text, logprob, top in zip(*columns, strict=True):
        alternatives = [(text if other == token else names[other], _finite(x)) for other, x in top.items()]
        yield text, _finite(logprob), alternatives


def for_chat(scored: Completion | Delta) -> Json | None:
    def entry(text: str, logprob: float) -> Json:
        return {"token": text, "logprob": logprob, "bytes": list(text.encode())}

    if scored.logprobs is None:
        return None
    content = [
        entry(text, logprob) | {"top_logprobs": [entry(*each) for each in top]}
        for text, logprob, top in _rows(scored)
    ]
    return {"content": content}


def for_completion(scored: Completion | Delta, offsets: Sequence[int]) -> Json:
    """The alternatives include the token itself. Of those that have the same text, the likeliest is kept."""
    rows = list(_rows(scored))
    tops: list[dict[str, float]] = [{} for _ in rows]
    for merged, (text, logprob, top) in zip(tops, rows, strict=True):
        for each in (*top, (text, logprob)):
            merged.setdefault(*each)
    return {
        "tokens": [row[0] for row in rows],
        "token_logprobs": [row[1] for row in rows],
        "top_logprobs": tops,
        "text_offset": list(offsets),
    }
