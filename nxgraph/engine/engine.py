"""The scheduler's own thread. Callers only wait, so Ctrl-C or their exceptions never land inside a step."""

import atexit
import contextlib
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from nxgraph.engine.cache.manager import CacheUsage
from nxgraph.engine.core import EngineCore
from nxgraph.engine.request import Request
from nxgraph.errors import Error
from nxgraph.programs.batch import Batch
from nxgraph.util.forking import ForkGuard

R = TypeVar("R")

_ENDED_AT_ONCE = 256  # ending a request wakes its callers, so very many would hold up the next step


class Engine:
    """The thread-safe interface to an `EngineCore`, which it runs on a thread of its own.

    The thread lives only while there is work, so an unused model is freed like any object.
    """

    def __init__(self, core: EngineCore, on_close: Callable[[], None] = lambda: None) -> None:
        self.core, self._scheduler = core, core.scheduler
        self.programs, self.max_length = core.runner.programs, core.max_length
        self.read_weight = core.runner.read
        self.closed, self._on_close = False, on_close
        self._inbox: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._cancelled: deque[Request] = deque()  # out of the scheduler, but not ended yet
        self._guard = ForkGuard("a loaded model")
        self._guard.check()
        self._serving = threading.Lock()
        self._lock = threading.RLock()  # reentrant, as collecting an abandoned stream cancels from anywhere
        self._thread: threading.Thread | None = None
        _engines.add(self)

    def call(self, function: Callable[[], R]) -> Future[R]:
        """Run `function` on the engine's thread, between steps."""
        self.require_other_thread()
        return self._post(function)

    def require_other_thread(self) -> None:
        """Raise on the engine's own thread, which would wait for itself for ever."""
        if threading.current_thread() is self._thread:
            raise Error("a model cannot be used from its own logits_processor, which runs inside its step")

    def _post(self, function: Callable[[], R]) -> Future[R]:
        self._guard.check()
        future: Future[R] = Future()
        with self._lock:
            if self.closed:
                raise Error("the model is closed")
            self._inbox.append((function, future))
            if not (self._thread and self._thread.is_alive()):
                self._start_thread()
        return future

    def _start_thread(self) -> None:
        self._thread = thread = threading.Thread(target=self._serve, name="nxgraph", daemon=True)
        _threads.add(thread)
        try:
            thread.start()
        except RuntimeError as error:  # Ctrl-C inside `start` can come out as a lock's error
            if isinstance(error.__context__, KeyboardInterrupt):
                raise error.__context__ from None
            raise

    def _call_if_open(self, function: Callable[[], object]) -> None:
        if not self._guard.forked:
            with self._lock:
                if not self.closed:
                    self._post(function)

    def submit(self, requests: Sequence[Request]) -> None:
        """Queue these requests in order. Those of different threads take turns."""
        caller, now = threading.get_ident(), time.perf_counter()
        for request in requests:
            request.submitted_at = now

        def add() -> None:
            for request in requests:
                self._scheduler.add(request, caller)

        self.call(add)

    @contextlib.contextmanager
    def running(self, requests: Sequence[Request]) -> Iterator[None]:
        """Submit these requests for a `with` block, and cancel those that are left when it ends."""
        try:
            self.submit(requests)
            yield
        finally:
            self.cancel(requests)

    @contextlib.contextmanager
    def watching(self, on_step: Callable[[Batch], object]) -> Iterator[None]:
        """Show each batch to `on_step` before it runs, on the engine's thread, during a `with` block."""
        self.core.on_step = on_step
        try:
            yield
        finally:
            self.core.on_step = None

    def cache_usage(self) -> CacheUsage:
        return CacheUsage(self.call(self._scheduler.cache.usage).result())

    def resume(self, request: Request) -> None:
        """Resume a request that paused because nobody was reading its stream."""
        self._call_if_open(lambda: self._scheduler.resume(request))

    def cancel(self, requests: Sequence[Request]) -> None:
        """End these requests after the current step. Their pages are freed, kept ones too."""
        live = [request for request in requests if request.keep or not request.ended]

        def remove() -> None:
            for request in live[:_ENDED_AT_ONCE]:
                self._scheduler.cancel(request)
            for request in live[_ENDED_AT_ONCE:]:
                self._scheduler.remove(request)
            self._cancelled += live[_ENDED_AT_ONCE:]

        if live:
            self._call_if_open(remove)

    def close(self) -> None:
        """End every request and free the devices. In a forked child they are the parent's, and stay."""
        if self._guard.forked:
            self.closed = True
            return
        self.require_other_thread()
        with self._lock:
            if self.closed:
                return
            self._inbox.extend([(self.core.close, Future()), (self._on_close, Future())])
            self.closed, thread = True, self._thread
        if thread and thread.is_alive():
            thread.join()
        with self._serving:
            while self._inbox or self._cancelled:
                self._between_steps()

    def _between_steps(self) -> None:
        for _ in range(len(self._inbox)):  # calls that come meanwhile wait for the next step to end
            function, future = self._inbox.popleft()
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)
        for _ in range(min(len(self._cancelled), _ENDED_AT_ONCE)):
            self._scheduler.cancel(self._cancelled.popleft())

    def _serve(self) -> None:
        # After Ctrl-C inside `call`, a thread may start although another has taken its place.
        with self._serving:
            while self._thread is threading.current_thread():
                if self._inbox or self._cancelled:
                    self._between_steps()
                if self._scheduler.busy:
                    self.core.step()
                    continue
                with self._lock:
                    if not self._inbox and not self._cancelled:
                        self._thread = None


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()
_threads: weakref.WeakSet[threading.Thread] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Python must not shut down under a running step."""
    for engine in list(_engines):
        engine.close()
    for thread in list(_threads):  # One may still be freeing a model that its user has dropped.
        if thread.is_alive():
            thread.join()
