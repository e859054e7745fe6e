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

_Task: TypeAlias = tuple[list[Callable[[int], object]], Future[None]]


def _serve(rank: int, tasks: SimpleQueue[_Task | None]) -> None:
    """A task is taken out of its list, so that the thread holds no buffer once the caller goes on."""
    while task := tasks.get():
        try:
            task[0].pop()(rank)
            task[1].set_result(None)
        except BaseException as error:
            task[1].set_exception(error)
        del task


class Cores:
    """All calls into libnrt for a model are made inside `with cores.held()`."""

    def __init__(self, tp: int) -> None:
        self.tp, self.runtime = tp, Runtime.join(self)
        self.nrt, self.ids = self.runtime.nrt, range(0)
        self._lock, self._closed = threading.Lock(), False
        self._owned: dict[Callable[[], None], None] = {}  # how to free each thing, oldest first
        self._due: deque[Callable[[], None]] = deque()
        self._ranks: list[tuple[threading.Thread, SimpleQueue[_Task | None]]] = []

    def reserve(self, footprint: Footprint) -> None:
        """Choose the cores, unless that has been done."""
        if self.ids:
            return
        self.ids = self.runtime.reserve(self, self.tp, footprint)
        for rank in range(self.tp if self.tp > 1 else 0):
            tasks = SimpleQueue[_Task | None]()
            thread = threading.Thread(target=_serve, args=(rank, tasks), name=f"neuron-{rank}", daemon=True)
            thread.start()
            self._ranks.append((thread, tasks))

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        guard.check()
        try:
            with self._lock:
                if self._closed:
                    raise Error("the model is closed")
                yield
        finally:
            self._settle()

    def each(self, what: str, task: Callable[[int], object]) -> None:
        """Run `task(rank)` on every rank at once. When all have ended, raise the cause of any failure."""

        def located(rank: int) -> None:
            try:
                task(rank)
            except NeuronError as error:
                error.where = f" ({what}, rank {rank})"
                if error.fatal:
                    self.runtime.failure = self.runtime.failure or str(error)
                raise

        if not self._ranks:
            return located(0)
        futures: list[Future[None]] = []
        try:
            for _, tasks in self._ranks:
                tasks.put(([located], future := Future[None]()))
                futures.append(future)
            wait(futures)
        finally:
            wait(futures)  # even after Ctrl-C, nothing may be freed under a running rank
        if errors := [error for future in futures if (error := future.exception())]:
            raise min(errors, key=lambda error: isinstance(error, NeuronError) and error.waited)

    def own(self, holder: object, free: Callable[[], None]) -> None:
        """Call `free` once: when `holder` is collected, or on closing."""
        self._owned[free] = None
        weakref.finalize(holder, self._soon, lambda: self._free(free)).atexit = False

    def _free(self, free: Callable[[], None]) -> None:
        if free in self._owned:
            del self._owned[free]
            free()

    def _soon(self, action: Callable[[], None]) -> None:
        """The collector may call from any thread, even in the middle of a step, so this never waits."""
        self._due.append(action)
        self._settle()

    def _settle(self) -> None:
        while self._due and not guard.forked and self._lock.acquire(blocking=False):
            try:
                while self._due:
                    self._due.popleft()()
            finally:
                self._lock.release()

    def abandon(self) -> None:
        self._soon(self._close)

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
        for thread, tasks in self._ranks:
            tasks.put(None)
            if thread is not threading.current_thread():
                thread.join()
        self.runtime.leave(self)
