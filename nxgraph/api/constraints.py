"""Constrained output."""

from collections.abc import Mapping
from typing import Any

from nxgraph.engine.request import Constraint, Request


class Constraints:
    """Makes the constraints of one model's requests."""

    def __init__(self, tokenizer: Any, vocab_size: int) -> None:
        self._tokenizer, self._vocab_size = tokenizer, vocab_size

    def of(self, request: Request, given: Mapping[str, Any]) -> Constraint | None:
        """The constraint that one prompt's settings ask for, if any."""
        return None
