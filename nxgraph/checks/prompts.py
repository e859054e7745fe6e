"""The tokens that a check runs on."""

from typing import Any

import numpy as np

from nxgraph.api.model import Model

_TEXT = (
    "In 1843 Ada Lovelace published a table of operations for an engine that was never built. She saw that "
    "it might weave patterns of symbols, just as a loom weaves flowers and leaves."
)
_RANDOM_TOKENS = 40


def _special_ids(model: Model) -> list[int]:
    """Ids that models often treat specially, and that no ordinary text holds."""
    named = [getattr(model.config, f"{name}_token_id", None) for name in ("pad", "bos", "eos")]
    return sorted({0, *(token for token in named if type(token) is int and 0 <= token < model.vocab_size)})


class Prompts:
    """The user's prompt, then a fixed text, then as many random tokens as a comparison needs.

    The text is always there, since a short or repetitive prompt hides mistakes in attention.
    """

    def __init__(self, model: Model, prompt: Any) -> None:
        self._vocab_size = model.vocab_size
        text = [] if model.tokenizer is None else model.tokenizer.encode(_TEXT)
        text = [token for token in text if token < model.vocab_size]
        if len(set(text)) < _RANDOM_TOKENS // 2:  # A toy tokenizer knows few of the words.
            text = self._random(_RANDOM_TOKENS, seed=0)
        special = _special_ids(model)
        text[-len(special) :] = special
        self._start: list[int] = ([] if prompt is None else model.encode(prompt)) + text
        self.length = len(self._start)

    def first(self, count: int) -> list[int]:
        return self._start[:count] + self._random(max(0, count - self.length), seed=1)

    def _random(self, count: int, seed: int) -> list[int]:
        return [int(token) for token in np.random.default_rng(seed).integers(self._vocab_size, size=count)]
