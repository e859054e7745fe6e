"""One model's cores: a thread for each rank, and everything on them that must be freed."""

import contextlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Future, wait
from queue import SimpleQueue
from typing import TypeAlias

from nxgraph.backends.neuron.memory import Footprint
from nxgraph.backends.neuron.nrt import NeuronError
from nxgraph.backends.neuron.runtime import Runtime, guard
from nxgraph.errors import Error

# The function is in a list so that the thread can drop it, and the buffers it holds, before the caller wakes.
_Task: TypeAlias = tuple[list[Callable[[int], object]], Future[None]]


class _RankThread:
    """The thread that makes one rank's calls into libnrt.

    It is not a `ThreadPoolExecutor`, which refuses work as soon as the main thread ends. A model must go on
    working in the user's other threads and in `atexit` handlers.
    """

    def __init__(self, rank: int) -> None:
        self._rank, self._tasks = rank, SimpleQueue[_Task | None]()
        self._thread = threading.Thread(target=self._serve, name=f"neuron-{rank}", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[int], object]) -> Future[None]:
        future = Future[None]()
        self._tasks.put(([function], future))
        return future

    def _serve(self) -> None:
        while task := self._tasks.get():
            functions, future = task
            try:
                functions.pop()(self._rank)
                future.set_result(None)
            except BaseException as error:
                future.set_exception(error)
            del task, future

    def stop(self) -> None:
        self._tasks.put(None)
        if self._thread is not threading.current_thread():  # The garbage collector may call from any thread.
            self._thread.join()


class Cores:
    """All calls into libnrt for a model are made inside `with cores.held()`."""

    def __init__(self, tp: int) -> None:
        self.tp, self.runtime = tp, Runtime.join(self)
        self.nrt, self.ids = self.runtime.nrt, range(0)
        self._lock, self._closed = threading.Lock(), False
        self._owned: dict[Callable[[], None], None] = {}  # how to free each thing, oldest first
        self._deferred: deque[Callable[[], None]] = deque()
        self._threads: list[_RankThread] = []

    def reserve(self, footprint: Footprint) -> None:
        """Choose the cores, unless that has been done."""
        if self.ids:
            return
        self.ids = self.runtime.reserve(self, self.tp, footprint)
        for rank in range(self.tp if self.tp > 1 else 0):
            self._threads.append(_RankThread(rank))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        guard.check()
        try:
            with self._lock:
                if self._closed:
                    raise Error("the model is closed")
                yield
        finally:
            self._run_deferred()

    def each(self, what: str, task: Callable[[int], object]) -> None:
        """Run `task(rank)` on every rank at once. When all have ended, raise the cause of any failure."""

        def run_rank(rank: int) -> None:
            try:
                task(rank)
            except NeuronError as error:
                error.where = f" ({what}, rank {rank})"
                if error.fatal:
                    self.runtime.failure = self.runtime.failure or str(error)
                raise

        if not self._threads:
            return run_rank(0)
        futures: list[Future[None]] = []
        try:
            for thread in self._threads:
                futures.append(thread.submit(run_rank))
            wait(futures)
        finally:
            wait(futures)  # Even after Ctrl-C, nothing may be freed while a rank is running.
        if errors := [error for future in futures if (error := future.exception())]:
            raise min(errors, key=lambda error: isinstance(error, NeuronError) and error.timed_out)

    def own(self, holder: object, free: Callable[[], None]) -> None:
        """Call `free` once: when `holder` is garbage-collected, or on closing."""
        self._owned[free] = None
        weakref.finalize(holder, self._defer, lambda: self._free(free)).atexit = False

    def _free(self, free: Callable[[], None]) -> None:
        if free in self._owned:
            del self._owned[free]
            free()

    def _defer(self, action: Callable[[], None]) -> None:
        """Run `action` once the lock is free. It never blocks, as finalizers may call it during a step."""
        self._deferred.append(action)
        self._run_deferred()

    def _run_deferred(self) -> None:
        while self._deferred and not guard.forked and self._lock.acquire(blocking=False):
            try:
                while self._deferred:
                    self._deferred.popleft()()
            finally:
                self._lock.release()

    def abandon(self) -> None:
        """Close without blocking. This is for finalizers."""
        self._defer(self._close)

    def close(self) -> None:
        if not guard.forked:
            with self._lock:
                self._close()

    def _close(self) -> None:
        if self._closed:
            return
        self._closed = True
        for free in reversed(list(self._owned)):
            self._free(free)
        for thread in self._threads:
            thread.stop()
        self.runtime.leave(self)
