"""A request's text, on its way from the engine's thread to its readers."""

import contextlib
import functools
import math
import queue
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any, Literal

from nxgraph.api.completion import Completion, Timing
from nxgraph.api.text.detokenizer import Detokenizer, token_texts
from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer
from nxgraph.api.text.message_parser import MessageParser
from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request

_UNREAD_TOKENS = 64  # A stream pauses this many tokens after it was last read.


class Output:
    """Detokenises a request's tokens and hands the text to listeners.

    The engine holds this and not the `Generation`, so that dropping the latter can cancel the request.
    `stop_tokens` add no text. `make_parser` is called when the message is first read, by its reader.
    """

    def __init__(
        self,
        engine: Engine,
        request: Request,
        tokenizer: FrozenTokenizer | None,
        stops: Sequence[str],
        *,
        streaming: bool,
        stop_tokens: Collection[int] = (),
        make_parser: Callable[[], MessageParser] | None = None,
    ) -> None:
        self.request, self._engine, self.tokenizer = request, engine, tokenizer
        self._detokenizer, self._stop_tokens = (
            Detokenizer(tokenizer, request.known_prompt, stops),
            stop_tokens,
        )
        self._parser = make_parser and functools.cache(make_parser)
        self._parsing = threading.Lock()  # The engine's thread never takes this one.
        if make_parser:
            self._detokenizer.specials = []
        self._pieces: list[str] = []  # A stream has one for each token, and then one for what was held back.
        self._listeners: list[Callable[[str | None], object]] = []
        # The lock is reentrant because garbage collection of an abandoned reader may take it at any point.
        self._lock = threading.RLock()
        self._num_decoded, self._ended = 0, False
        self._waiters, self._pause_at = 0, math.inf
        self._error: Exception | None = None
        if streaming or stops:
            request.watch, request.on_end = self._on_token, self._end

    def _publish(self, tokens: Sequence[int], *, final: bool = False) -> None:
        self._num_decoded += len(tokens)
        if tokens and tokens[-1] in self._stop_tokens:
            tokens = tokens[:-1]
        piece = self._detokenizer.feed(tokens, final=final)
        self._pieces.append(piece)
        for listener in self._listeners:
            listener(piece)

    def _on_token(self, token: int) -> bool:
        with self._lock:
            self._publish([token])
            self.request.unread = self._num_decoded >= self._pause_at and not self._waiters
        return self._detokenizer.stopped

    def _end(self) -> None:
        with self._lock:
            if not self._ended and not self.request.done.exception():
                try:
                    self._publish(self.request.new_tokens[self._num_decoded :], final=True)
                except Exception as error:  # On the engine's thread, it would fail every request.
                    self._error = error
            self._ended = True
            while self._listeners:
                self._listeners.pop()(None)

    def listen(self, listener: Callable[[str | None], object]) -> None:
        """Have `listener` called with every piece so far and to come, and then with None."""
        with self._lock:
            for piece in [*self._pieces, None] if self._ended else self._pieces:
                listener(piece)
            self._listeners.append(listener)

    def wait(self, timeout: float) -> bool:
        """Whether a stream ends within `timeout` seconds."""
        ends: queue.SimpleQueue[None] = queue.SimpleQueue()

        def listener(piece: str | None) -> None:
            if piece is None:
                ends.put(None)

        try:
            self.listen(listener)
            with contextlib.suppress(queue.Empty):
                ends.get(timeout=min(timeout, threading.TIMEOUT_MAX))
        finally:
            with self._lock:
                self._listeners = [each for each in self._listeners if each is not listener]
        return self.request.ended

    def add_waiter(self) -> None:
        """Resume the request if it is paused, and let it run."""
        with self._lock:
            self._waiters += 1
            paused, self.request.unread = self.request.unread, False
        if paused:
            self._engine.resume(self.request)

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

    def message(self) -> dict[str, Any] | None:
        """The message so far, or None if the answer is not parsed."""
        if not self._parser:
            return None
        with self._parsing:
            with self._lock:
                text, ended = "".join(self._pieces), self._ended
                specials = list(self._detokenizer.specials or ())
            parser = self._parser()
            parser.advance(text, specials)
            if ended:
                parser.finish(text, is_cut=self._finish_reason() != "stop")
            return parser.message()

    def _finish_reason(self) -> Literal["stop", "length"] | None:
        if not self._ended or self.request.done.exception():
            return None
        return "stop" if self._detokenizer.stopped else self.request.finish_reason

    def require_success(self) -> None:
        """Raise the error of a stream that has ended, if it has one."""
        self.request.join()
        if self._error:
            raise self._error

    def completion(self) -> Completion:
        """The result of a request that has finished, or what a stream has so far."""
        request, params = self.request, self.request.params
        if request.ended:
            self._end()
        if self._error:
            raise self._error
        with self._lock:
            count, text, reason = self._num_decoded, "".join(self._pieces), self._finish_reason()
        tokens = request.new_tokens[:count]
        logprobs = top = texts = top_texts = None
        if params.logprobs is not None:
            logprobs, top = request.logprobs[:count], request.top_logprobs[:count]
            if self.tokenizer:
                texts, top_texts = token_texts(self.tokenizer, request.known_prompt, tokens, top)
        scores_prompt = params.prompt_logprobs is not None
        return Completion(
            tokens,
            text,
            reason,
            logprobs,
            top,
            texts,
            top_texts,
            message=self.message() or {},
            prompt_tokens=request.prompt_length,
            cached_tokens=request.cached_tokens,
            timing=_timing(request),
            taps=request.recorded,
            prompt_logprobs=list(request.prompt_logprobs) if scores_prompt else None,
            prompt_top_logprobs=list(request.prompt_top_logprobs) if scores_prompt else None,
        )


def _timing(request: Request) -> Timing:
    start, times = request.submitted_at, (request.started_at, request.first_token_at, request.ended_at)
    return Timing(*(None if start is None or time is None else time - start for time in times))
