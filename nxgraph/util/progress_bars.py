"""tqdm's bars, drawn so that they break no text and need no widgets. Use them through `progress_bar`."""

import html
import sys
import threading
import weakref
from typing import Any, ClassVar

from tqdm import tqdm

_QUIET_SECONDS = 2


class Bar(tqdm):  # type: ignore[type-arg]
    """A bar that shares nothing with the user's.

    tqdm's own would start a thread, and its lock would fix multiprocessing's start method.
    """

    monitor_interval = 0
    _instances: ClassVar[weakref.WeakSet["Bar"]] = weakref.WeakSet()
    _lock = threading.RLock()


class TerminalBar(Bar):
    """Drawn after the cursor, which stays put: a carriage return would wipe out streamed text."""

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg is None and self.disable:  # Another thread has just closed it.
            return
        text = f" {self}" if msg is None else msg
        # Save the cursor, stop wrapping, write, clear the rest of the line, and undo the first two.
        sys.stderr.write(f"\x1b7\x1b[?7l{text}\x1b[K\x1b[?7h\x1b8")
        sys.stderr.flush()


class NotebookBar(Bar):
    """A line of a cell's output. Jupyter cannot remove an output, so the line stays, with its final count.

    Quick work therefore shows nothing, and all the bars of one cell take turns on one line.
    """

    _line: ClassVar[tuple[int, Any]] = (-1, None)  # the latest cell that showed a bar, and its display handle

    def __init__(self, cell: int, **options: Any) -> None:
        self._cell, self._shown = cell, False
        super().__init__(**options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        is_done = self.disable or self.n == self.total
        if self._shown or (not is_done and self.format_dict["elapsed"] >= _QUIET_SECONDS):
            self._draw()

    def close(self) -> None:
        with self._lock:
            if not self.disable:
                self.disable = True
                self._instances.discard(self)
                self.display()

    def _draw(self) -> None:
        from IPython.display import DisplayHandle

        # With no value, a bar only shows that work goes on.
        is_counting = self.disable or (self.total or 0) > 1
        position = f' value="{self.n}" max="{self.total or self.n}"' if is_counting else ""
        label = str(self)
        content = {"text/html": f"<progress{position}></progress> {html.escape(label)}", "text/plain": label}
        cell, handle = NotebookBar._line
        if cell == self._cell:
            handle.update(content, raw=True)
        else:
            NotebookBar._line = self._cell, (handle := DisplayHandle())  # type: ignore[no-untyped-call]
            handle.display(content, raw=True)  # type: ignore[no-untyped-call]
        self._shown = True
