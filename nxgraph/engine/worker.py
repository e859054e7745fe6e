"""The scheduler's own thread. Callers only wait, so Ctrl-C or their exceptions never land inside a step."""

import atexit
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any, TypeVar

from nxgraph.engine.request import Request
from nxgraph.engine.scheduler import Scheduler
from nxgraph.errors import Error

R = TypeVar("R")


class Engine:
    """Thread-safe. The thread lives only while there is work, so an unused model is freed like any object."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self.closed = False
        self._inbox: deque[tuple[Callable[[], Any], Future[Any]]] = deque()
        self._lock = threading.RLock()  # reentrant, as collecting an abandoned stream cancels from anywhere
        self._thread: threading.Thread | None = None
        _engines.add(self)

    def call(self, function: Callable[[], R]) -> Future[R]:
        """Run `function` on the engine's thread, between steps."""
        future: Future[R] = Future()
        with self._lock:
            if self.closed:
                raise Error("the model is closed")
            self._inbox.append((function, future))
            if not (self._thread and self._thread.is_alive()):
                self._thread = threading.Thread(target=self._serve, name="nxgraph", daemon=True)
                self._thread.start()
        return future

    def submit(self, requests: Sequence[Request]) -> None:
        self.call(lambda: [self.scheduler.add(request) for request in requests])  # type: ignore[func-returns-value]

    def cancel(self, requests: Sequence[Request]) -> None:
        """End these requests after the current step. Their pages are freed, kept ones too."""
        live = [request for request in requests if request.keep or not request.done.done()]
        with self._lock:
            if live and not self.closed:
                self.call(lambda: [self.scheduler.cancel(request) for request in live])  # type: ignore[func-returns-value]

    def close(self) -> None:
        with self._lock:
            if self.closed:
                return
            self._inbox.append((self.scheduler.close, Future()))
            self.closed, thread = True, self._thread
        if thread and thread.is_alive():
            thread.join()
        self._drain()

    def _drain(self) -> None:
        while self._inbox:
            function, future = self._inbox.popleft()
            try:
                future.set_result(function())
            except BaseException as error:
                future.set_exception(error)

    def _serve(self) -> None:
        # After Ctrl-C inside `call`, a thread may start although another has taken its place.
        while self._thread is threading.current_thread():
            self._drain()
            if self.scheduler.busy:
                self.scheduler.step()
                continue
            with self._lock:
                if not self._inbox:
                    self._thread = None


_engines: weakref.WeakSet[Engine] = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    """Python must not shut down under a running step."""
    for engine in list(_engines):
        engine.close()
