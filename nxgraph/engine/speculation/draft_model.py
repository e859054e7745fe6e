"""Drafts from a smaller model, which has an engine core and a KV cache of its own."""

import warnings
from dataclasses import replace
from itertools import takewhile

from nxgraph.engine.core import EngineCore
from nxgraph.engine.request import Request
from nxgraph.engine.scheduler import Drafter

_MODEL_DRAFTS = 4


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
                params = replace(request.params, max_new_tokens=count, min_new_tokens=0, logprobs=None)
                drafts[request] = Request(
                    self._readable(request.tokens), params, parent=self._latest.get(request), keep=True
                )
                self.core.scheduler.add(drafts[request])
        while self.core.scheduler.busy:
            self.core.step()
        for draft in drafts.values():
            if error := draft.done.exception():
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
