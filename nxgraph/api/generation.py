"""`Generation`: the caller's handle on a running request."""

from __future__ import annotations

import asyncio
import contextlib
import math
import queue
import weakref
from collections import deque
from collections.abc import AsyncIterator, Callable, Coroutine, Generator
from typing import Any, NoReturn, TypeAlias, TypeVar

from nxgraph.api.completion import Completion, Delta
from nxgraph.api.deltas import DeltaReader
from nxgraph.api.output import Output
from nxgraph.api.text.frozen_tokenizer import require_tokenizer
from nxgraph.engine.engine import Engine
from nxgraph.util.forking import ForkGuard
from nxgraph.util.validation import real_number

T = TypeVar("T")
# A reader takes each piece and then None, with whether more are waiting. It returns what to yield, or None.
Reader: TypeAlias = Callable[[str | None, bool], T | None]


class Generation(Coroutine[Any, Any, Completion]):
    """A running request. Call `result()` or `await` it; or iterate, also with `async for`, for its text.

    Leaving a loop over it early, interrupting a wait, or dropping the last reference to it cancels it.
    While an iterator over it is kept but not read, and nobody waits for its result, it pauses.
    """

    def __init__(self, engine: Engine, output: Output) -> None:
        self.request, self._engine, self._output = output.request, engine, output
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
        """Whether the request has ended: finished, failed or cancelled."""
        self._guard.check()
        if self.request.unread:  # Polling counts as reading.
            with self._output.reading():
                pass
        return self.request.ended

    def cancel(self) -> None:
        """End the request if it is unfinished. `partial` still gives what it has generated."""
        self._engine.cancel([self.request])

    def result(self, timeout: float | None = None) -> Completion:
        """Wait for the completion. After `timeout` seconds, raise TimeoutError and leave it running."""
        timeout = None if timeout in (None, math.inf) else real_number("timeout", timeout, 0)
        self._require_can_wait()
        timed_out = False
        try:
            self._guard.check()
            self._output.add_waiter()
            if timed_out := timeout is not None and not self._output.wait(timeout):
                raise TimeoutError(f"the request has not finished after {timeout:g} seconds")
            self.request.join()
        finally:
            if not timed_out:
                self.cancel()
        return self._output.completion()

    def _require_can_wait(self) -> None:
        if not self.request.ended:
            self._engine.require_other_thread()

    def partial(self) -> Completion:
        """What has been generated so far, also after a cancel. Its `finish_reason` is None until the end."""
        self._guard.check()
        return self._output.completion()

    def deltas(self) -> Deltas:
        """Iterate over this, also with `async for`, for each `Delta`. Tool calls come only in the result."""
        return Deltas(self)

    def __iter__(self) -> Generator[str, None, None]:
        return self._read(self._text)

    def __aiter__(self) -> AsyncIterator[str]:
        return self._read_async(self._text)

    def _text(self) -> Reader[str]:
        require_tokenizer(self._output.tokenizer, "it has no text to stream")
        return lambda piece, _: piece or None

    def _deltas(self) -> Reader[Delta]:
        return DeltaReader(self._output).take

    def _read(self, make_reader: Callable[[], Reader[T]]) -> Generator[T, None, None]:
        self._require_can_wait()
        try:
            self._guard.check()
            pieces: queue.SimpleQueue[str | None] = queue.SimpleQueue()
            take = make_reader()
            self._output.listen(pieces.put)
            while True:
                with self._output.reading():
                    piece = pieces.get()
                if (item := take(piece, not pieces.empty())) is not None:
                    yield item
                if piece is None:
                    break
                self._guard.check()
            self._output.require_success()
        finally:
            self.cancel()

    async def _read_async(self, make_reader: Callable[[], Reader[T]]) -> AsyncIterator[T]:
        def deliver(piece: str | None) -> None:
            pieces.append(piece)
            if len(pieces) == 1:  # Waking the loop is slow, and a reader that is behind needs no waking.
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(arrived.set)

        try:
            self._guard.check()
            pieces, arrived = deque[str | None](), asyncio.Event()
            loop = asyncio.get_running_loop()
            take = make_reader()
            self._output.listen(deliver)
            while True:
                with self._output.reading():
                    while not pieces:
                        arrived.clear()
                        await arrived.wait()
                piece = pieces.popleft()
                if (item := take(piece, bool(pieces))) is not None:
                    yield item
                if piece is None:
                    break
                self._guard.check()
            self._output.require_success()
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


class Deltas:
    """A generation's deltas from its start, for `for` and `async for`. Leaving the loop early cancels it."""

    def __init__(self, generation: Generation) -> None:
        self._generation = generation

    def __iter__(self) -> Generator[Delta, None, None]:
        return self._generation._read(self._generation._deltas)

    def __aiter__(self) -> AsyncIterator[Delta]:
        return self._generation._read_async(self._generation._deltas)
