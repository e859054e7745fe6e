"""The head's inputs: each choice's settings, random draws and marks on the vocabulary."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from nxgraph.engine.request import Request
from nxgraph.graph.dtypes import Array
from nxgraph.programs.programs import DRAWS, PENALTY, PICK, SETTINGS, Head
from nxgraph.programs.sampler import BANNED, SEEN, side


class Choice(NamedTuple):
    """The token at `position`, which comes after `drafts`, from row `pick` of the hidden states."""

    request: Request
    pick: int
    position: int
    drafts: Sequence[int] = ()

    @property
    def banned(self) -> tuple[int, ...]:
        settings = self.request.settings
        too_soon = self.position - self.request.prompt_length < settings.min_new_tokens
        return settings.banned + settings.eos if too_soon else settings.banned


def controls(choices: Sequence[Choice], picks: Sequence[int], head: Head, vocabulary: int) -> Array:
    draws = 2 * side(vocabulary)
    table = np.ones((head.rows, DRAWS + draws if head.samples else SETTINGS), np.float32)
    table[:, PICK] = [*picks, *[0] * (head.rows - len(picks))]
    if head.samples:
        table[:, SETTINGS] = 0
    for row, choice in zip(table, choices, strict=False):
        s = choice.request.settings
        row[PENALTY] = s.repetition_penalty
        if s.temperature:
            # The floors keep float32 from flushing these to 0, which would mean something else.
            row[SETTINGS:DRAWS] = (
                max(s.temperature, 1e-30),
                min(s.top_k, vocabulary),
                max(s.top_p, 1e-30),
                s.min_p,
            )
            row[DRAWS:] = choice.request.waits(choice.position, draws)
    return table


def marks(choices: Sequence[Choice], head: Head, vocabulary: int) -> Array | None:
    """None where no choice has any."""
    if not any(choice.request.settings.repetition_penalty != 1 or choice.banned for choice in choices):
        return None
    table = np.zeros((head.rows, vocabulary), np.uint8)
    for row, choice in zip(table, choices, strict=False):
        if choice.request.settings.repetition_penalty != 1:
            row[[*choice.request.tokens, *choice.drafts]] = SEEN
        row[[token for token in choice.banned if token < vocabulary]] = BANNED
    return table
