"""tqdm's bars, drawn so that they leave no trace and need no widgets. Use them through `progress_bar`."""

import html
import sys
import threading
import weakref
from typing import Any, ClassVar

from tqdm import tqdm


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
        text = f" {self}" if msg is None else msg
        # Save the cursor, stop wrapping, write, clear the rest of the line, and undo the first two.
        sys.stderr.write(f"\x1b7\x1b[?7l{text}\x1b[K\x1b[?7h\x1b8")
        sys.stderr.flush()


class NotebookBar(Bar):
    """One output of the running cell, which any thread may update. It ends up empty."""

    _output: Any = None

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        from IPython.display import DisplayHandle

        content = {}
        if msg is None:
            # With no value, a bar shows that work goes on, which is all there is to say of a single step.
            position = f' value="{self.n}" max="{self.total}"' if (self.total or 0) > 1 else ""
            fields = dict(self.format_dict)
            fields["bar_format"] = fields["bar_format"].replace("{bar:20}", "")
            label = self.format_meter(**fields)
            content = {
                "text/html": f"<progress{position}></progress> {html.escape(label)}",
                "text/plain": label,
            }
        if self._output:
            self._output.update(content, raw=True)
        else:
            self._output = DisplayHandle()  # type: ignore[no-untyped-call]
            self._output.display(content, raw=True)
