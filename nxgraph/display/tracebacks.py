"""Tracebacks in IPython that show the user's lines and not nxgraph's.

IPython and its debugger skip a frame that has the variable `__tracebackhide__`. `%xmode Verbose --show`
brings such frames back.
"""

import linecache
import sys
from traceback import walk_stack, walk_tb
from types import FrameType, TracebackType

from nxgraph.errors import Error
from nxgraph.graph.trace import is_users, place
from nxgraph.util.progress import ipython


def hide_callers(traceback: TracebackType) -> None:
    """Hide nxgraph's frames above the user's last line, also those that the exception has yet to leave.

    If that line called nxgraph and the fault is there, the frames below it still show.
    """
    if last := _users_last(traceback):
        inner = [frame for frame, _ in walk_tb(traceback)]
        outer = [frame for frame, _ in walk_stack(traceback.tb_frame)]
        for frame in outer + inner[: inner.index(last.tb_frame)]:
            if not _is_shown(frame):
                frame.f_locals["__tracebackhide__"] = True


def render(error: Error) -> list[str]:
    """The message names the cause, so the traceback ends at the user's line. `%debug` then starts there."""
    traceback = error.__traceback__
    if traceback and (last := _users_last(traceback)):
        last.tb_next = None
        hide_callers(traceback)
    if error.__cause__ and error.__cause__.__traceback__:
        hide_callers(error.__cause__.__traceback__)
    lines: list[str] = ipython().InteractiveTB.structured_traceback(type(error), error, traceback)
    shown = [(frame.f_code.co_filename, line) for frame, line in walk_tb(traceback)]
    # Some mistakes are found in the graph, after the function that made them has returned.
    if error.location and error.location not in shown and (source := linecache.getline(*error.location)):
        lines.append(f"\n----> {place(error.location)}: {source.strip()}")
    return lines


def _is_shown(frame: FrameType) -> bool:
    """Python's own frames, such as those of a future or a context manager, only lie between nxgraph's."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return is_users(frame) and package not in sys.stdlib_module_names


def _users_last(traceback: TracebackType | None) -> TracebackType | None:
    last = None
    while traceback:
        last = traceback if _is_shown(traceback.tb_frame) else last
        traceback = traceback.tb_next
    return last
