"""`Generation`: the caller's handle on a running request."""

from __future__ import annotations

import asyncio
import contextlib
import queue
import weakref
from collections.abc import AsyncIterator, Coroutine, Generator, Sequence
from typing import Any, NoReturn

from nxgraph.api.completion import Completion
from nxgraph.api.output import Output
from nxgraph.engine.engine import Engine
from nxgraph.engine.request import Request
from nxgraph.util.forking import ForkGuard


class Generation(Coroutine[Any, Any, Completion]):
    """A running request. Call `result()` or `await` it; or iterate, also with `async for`, for its text.

    Leaving a loop over it early, interrupting a wait, or dropping the last reference to it cancels it.
    While an iterator over it is kept but not read, and nobody waits for its result, it pauses.
    """

    def __init__(
        self, engine: Engine, request: Request, tokenizer: Any, stops: Sequence[str], *, streaming: bool
    ) -> None:
        self.request, self._engine = request, engine
        self._output = Output(engine, request, tokenizer, stops, streaming=streaming)
        self._guard = ForkGuard("a request")
        self._guard.check()

    def start(self) -> None:
        """Submit the request. `Model.submit` has done so for the generations that it returns."""
        try:
            weakref.finalize(self, self._engine.cancel, [self.request])
            self._engine.submit([self.request])
        except BaseException:
            self.cancel()
            raise

    def stream(self) -> Generator[str, None, None]:
        """Submit the request on first use, so that a stream that nobody reads costs nothing."""
        try:
            self.start()
            yield from self
        finally:
            self.cancel()

    def done(self) -> bool:
        self._guard.check()
        if self.request.unread:  # Polling counts as reading.
            with self._output.reading():
                pass
        return self.request.ended

    def cancel(self) -> None:
        self._engine.cancel([self.request])

    def result(self) -> Completion:
        try:
            self._guard.check()
            self._output.add_waiter()
            self.request.join()
        finally:
            self.cancel()
        return self._output.completion()

    def __iter__(self) -> Generator[str, None, None]:
        try:
            self._guard.check()
            pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
            self._output.listen(pieces.put)
            while True:
                with self._output.reading():
                    piece = pieces.get()
                if piece is None:
                    break
                yield piece
                self._guard.check()
            self.result()
        finally:
            self.cancel()

    async def __aiter__(self) -> AsyncIterator[str]:
        def deliver(piece: str | None) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(pieces.put_nowait, piece)

        try:
            self._guard.check()
            pieces: asyncio.Queue[str | None] = asyncio.Queue()
            loop = asyncio.get_running_loop()
            self._output.listen(deliver)
            while True:
                with self._output.reading():
                    piece = await pieces.get()
                if piece is None:
                    break
                yield piece
                self._guard.check()
            self.result()
        finally:
            self.cancel()

    def __await__(self) -> Generator[Any, None, Completion]:
        try:
            self._guard.check()
            if not self.request.ended:
                self._output.add_waiter()
                yield from asyncio.wrap_future(self.request.done)
        finally:
            self.cancel()
        return self.result()

    # A task drives a coroutine through the methods below. It would wrap a mere awaitable, which then would
    # not hear that the task was cancelled before its first step.

    def send(self, value: None) -> Any:
        """Return a future for the task to wait on, or raise `StopIteration` with the result."""
        if self.done():
            raise StopIteration(self.result())
        self._output.add_waiter()
        return next(iter(asyncio.wrap_future(self.request.done)))

    def throw(self, error: Any, *_: object) -> NoReturn:
        self.cancel()
        raise error

    def close(self) -> None:
        self.cancel()
