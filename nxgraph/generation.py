"""A request that is under way."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import threading
from collections.abc import AsyncIterator, Callable, Generator, Sequence
from typing import Any

from nxgraph.completion import Completion
from nxgraph.detokenizer import Detokenizer, token_texts
from nxgraph.engine.request import Request
from nxgraph.engine.worker import Engine
from nxgraph.frozen_tokenizer import require_tokenizer


class Generation:
    """A request under way. Call `result()` or `await` it; or iterate, also with `async for`, for its text.

    Leaving a loop over it early, or interrupting a wait, cancels it.
    """

    def __init__(
        self, engine: Engine, request: Request, tokenizer: Any, stops: Sequence[str], *, live: bool
    ) -> None:
        self.request, self._engine, self._tokenizer = request, engine, tokenizer
        self._transcript = Detokenizer(tokenizer, request.tokens, stops)
        self._pieces: list[str] = []
        self._listeners: list[Callable[[str | None], object]] = []
        self._lock = threading.Lock()
        self._fed, self._ended = 0, False
        self._error: Exception | None = None
        if live or stops:
            request.watch, request.on_end = self._on_token, self._end

    def _publish(self, piece: str) -> None:
        if piece:
            self._pieces.append(piece)
            for listener in self._listeners:
                listener(piece)

    def _on_token(self, token: int) -> bool:
        with self._lock:
            self._fed += 1
            self._publish(self._transcript.feed([token]))
        return self._transcript.stopped

    def _end(self) -> None:
        with self._lock:
            if not self._ended and not self.request.done.exception():
                try:
                    self._publish(self._transcript.feed(self.request.new_tokens[self._fed :], final=True))
                except Exception as error:  # raised on the engine's thread, it would fail every request
                    self._error = error
            self._ended = True
            while self._listeners:
                self._listeners.pop()(None)

    def _listen(self, listener: Callable[[str | None], object]) -> None:
        """Have `listener` called with every piece so far and to come, and then with None."""
        require_tokenizer(self._tokenizer, "it has no text to stream")
        with self._lock:
            for piece in [*self._pieces, None] if self._ended else self._pieces:
                listener(piece)
            self._listeners.append(listener)

    def done(self) -> bool:
        return self.request.done.done()

    def cancel(self) -> None:
        self._engine.cancel([self.request])

    def result(self) -> Completion:
        request = self.request
        try:
            request.done.result()
        finally:
            self.cancel()
        self._end()
        if self._error:
            raise self._error
        assert request.finish_reason
        scored = request.settings.logprobs is not None
        logprobs, top = (request.logprobs, request.top_logprobs) if scored else (None, None)
        reason = "stop" if self._transcript.stopped else request.finish_reason
        tokens, tokenizer = request.new_tokens, self._tokenizer
        prompt = request.tokens[: len(request.tokens) - len(tokens)]
        texts = token_texts(tokenizer, prompt, tokens, top or ()) if scored and tokenizer else (None, None)
        return Completion(tokens, "".join(self._pieces), reason, logprobs, top, *texts)

    def __iter__(self) -> Generator[str, None, None]:
        pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
        try:
            self._listen(pieces.put)
            while (piece := pieces.get()) is not None:
                yield piece
            self.result()
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncIterator[str]:
        pieces: asyncio.Queue[str | None] = asyncio.Queue()
        loop = asyncio.get_running_loop()

        def deliver(piece: str | None) -> None:
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        try:
            self._listen(deliver)
            while (piece := await pieces.get()) is not None:
                yield piece
            self.result()
        finally:
            self.cancel()

    def __await__(self) -> Generator[Any, None, Completion]:
        try:
            yield from asyncio.wrap_future(self.request.done).__await__()
        finally:
            self.cancel()
        return self.result()
