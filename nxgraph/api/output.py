"""A request's text, on its way from the engine's thread to its readers."""

import contextlib
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from nxgraph.api.completion import Completion
from nxgraph.api.text.detokenizer import Detokenizer, token_texts
from nxgraph.api.text.frozen_tokenizer import require_tokenizer
from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request

_UNREAD_TOKENS = 64  # A stream pauses this many tokens after it was last read.


class Output:
    """Detokenises a request's tokens and hands the text to listeners.

    The engine holds this and not the `Generation`, so that dropping the latter can cancel the request.
    """

    def __init__(
        self, engine: Engine, request: Request, tokenizer: Any, stops: Sequence[str], *, streaming: bool
    ) -> None:
        self._request, self._engine, self._tokenizer = request, engine, tokenizer
        self._detokenizer = Detokenizer(tokenizer, request.tokens, stops)
        self._pieces: list[str] = []
        self._listeners: list[Callable[[str | None], object]] = []
        # The lock is reentrant because garbage collection of an abandoned reader may take it at any point.
        self._lock = threading.RLock()
        self._num_decoded, self._ended = 0, False
        self._waiters, self._pause_at = 0, math.inf
        self._error: Exception | None = None
        if streaming or stops:
            request.watch, request.on_end = self._on_token, self._end

    def _publish(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            for listener in self._listeners:
                listener(piece)

    def _on_token(self, token: int) -> bool:
        with self._lock:
            self._num_decoded += 1
            self._publish(self._detokenizer.feed([token]))
            self._request.unread = self._num_decoded >= self._pause_at and not self._waiters
        return self._detokenizer.stopped

    def _end(self) -> None:
        with self._lock:
            if not self._ended and not self._request.done.exception():
                try:
                    self._publish(
                        self._detokenizer.feed(self._request.new_tokens[self._num_decoded :], final=True)
                    )
                except Exception as error:  # On the engine's thread, it would fail every request.
                    self._error = error
            self._ended = True
            while self._listeners:
                self._listeners.pop()(None)

    def listen(self, listener: Callable[[str | None], object]) -> None:
        """Have `listener` called with every piece so far and to come, and then with None."""
        require_tokenizer(self._tokenizer, "it has no text to stream")
        with self._lock:
            for piece in [*self._pieces, None] if self._ended else self._pieces:
                listener(piece)
            self._listeners.append(listener)

    def add_waiter(self) -> None:
        """Resume the request if it is paused, and let it run."""
        with self._lock:
            self._waiters += 1
            paused, self._request.unread = self._request.unread, False
        if paused:
            self._engine.resume(self._request)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """The request runs during the block. A stream then pauses unless it is read again soon."""
        self.add_waiter()
        try:
            yield
        finally:
            with self._lock:
                self._waiters -= 1
                if self._listeners:
                    self._pause_at = self._num_decoded + _UNREAD_TOKENS

    def completion(self) -> Completion:
        """The result of a request that has finished."""
        request = self._request
        self._end()
        if self._error:
            raise self._error
        assert request.finish_reason
        scored = request.params.logprobs is not None
        logprobs, top = (request.logprobs, request.top_logprobs) if scored else (None, None)
        reason = "stop" if self._detokenizer.stopped else request.finish_reason
        tokens, tokenizer = request.new_tokens, self._tokenizer
        prompt = request.tokens[: request.prompt_length]
        texts = token_texts(tokenizer, prompt, tokens, top or ()) if scored and tokenizer else (None, None)
        return Completion(tokens, "".join(self._pieces), reason, logprobs, top, *texts)
