"""Drafts from a smaller model, which has an engine core and a KV cache of its own."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

import numpy as np

from nxgraph.engine.core import EngineCore
from nxgraph.engine.host_sampling import NoTokenAllowed, UserProcessor
from nxgraph.engine.request import Constraint, Request
from nxgraph.engine.scheduler import Drafter
from nxgraph.graph.dtypes import Array

_MODEL_DRAFTS = 4


class _DraftConstraint:
    """A request's constraint for its draft, which leaves it unchanged and may have another `vocab_size`."""

    def __init__(self, target: Constraint, vocab_size: int) -> None:
        self._target, self._vocab_size = target, vocab_size
        self._tokens: list[int] = []

    def forbidden(self, drafts: Sequence[int]) -> Array:
        mask = self._target.forbidden([*self._tokens, *drafts])[: self._vocab_size]
        return np.append(mask, np.ones(self._vocab_size - len(mask), bool))

    def num_valid(self, drafts: Sequence[int]) -> int:
        return max(0, self._target.num_valid([*self._tokens, *drafts]) - len(self._tokens))

    def accept(self, token: int) -> bool:
        self._tokens.append(token)
        return self._target.num_valid(self._tokens) < len(self._tokens)


class DraftModel(Drafter):
    """Proposes the tokens of a smaller model. It samples with the target's noise, so they tend to agree.

    If it fails once, it is closed and proposes nothing more.
    """

    def __init__(self, core: EngineCore, vocab_size: int) -> None:
        """`vocab_size` is the target's, which may be padded to another size than the draft's."""
        self.core, self._vocab_size = core, vocab_size
        self._own_vocab_size = core.runner.programs.model.vocab_size
        self._latest: dict[Request, Request] = {}
        self._closed = False

    def propose(self, room: dict[Request, int]) -> dict[Request, list[int]]:
        if self._closed:
            return {}
        drafts = {}
        for request, most in room.items():
            count = min(most, _MODEL_DRAFTS, self.core.max_length - len(request.tokens))
            if count > 0:
                drafts[request] = self._draft(request, count)
                self.core.scheduler.add(drafts[request])
        while self.core.scheduler.busy:
            self.core.step()
        for draft in drafts.values():
            if (error := draft.done.exception()) and not isinstance(error, NoTokenAllowed):
                self.close()
                warnings.warn(
                    f"the draft model failed, so nxgraph goes on without it: {error!r}", stacklevel=1
                )
                return {}
        for request, draft in drafts.items():
            self.forget(request)
            self._latest[request] = draft
        return {
            request: list(takewhile(lambda token: token < self._vocab_size, draft.new_tokens))
            for request, draft in drafts.items()
        }

    def _draft(self, request: Request, count: int) -> Request:
        params = replace(
            request.params,
            max_new_tokens=count,
            min_new_tokens=0,
            logprobs=None,
            prompt_logprobs=None,
            processors=tuple(p for p in request.params.processors if not isinstance(p, UserProcessor)),
        )
        constraint = request.constraint and _DraftConstraint(request.constraint, self._own_vocab_size)
        tokens, parent = self._readable(request.tokens), self._latest.get(request)
        return Request(tokens, params, parent=parent, keep=True, constraint=constraint, salt=request.salt)

    def _readable(self, tokens: list[int]) -> list[int]:
        """The tokens, with 0 for each that the draft lacks. That can only make its proposals worse."""
        size = self._own_vocab_size
        return tokens if size >= self._vocab_size else [token if token < size else 0 for token in tokens]

    def forget(self, request: Request) -> None:
        if draft := self._latest.pop(request, None):
            self.core.scheduler.cancel(draft)

    def close(self) -> None:
        self._closed = True
        self._latest.clear()
        self.core.close()
