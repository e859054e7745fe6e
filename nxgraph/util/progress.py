"""Progress bars for terminals and notebooks. They stay out of pipes."""

import os
import sys
import threading
from typing import Any

_UNKNOWN_TOTAL = "{desc} {n_fmt} [{elapsed}, {rate_fmt}{postfix}]"
_SEVERAL_STEPS = "{desc} {bar:20} {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]"


def ipython() -> Any:
    """The IPython shell that runs this process, if there is one."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def progress_bar(description: str, total: int, unit: str, *, delay: float = 0, show: bool = True) -> Any:
    """A tqdm bar that any thread may update. A `total` of 0 is unknown.

    In a terminal it vanishes when it closes, and with `delay` it appears at the first update after that many
    seconds. A notebook shows it only for slow work that the cell itself is waiting for.
    """
    from nxgraph.util.progress_bars import NotebookBar, TerminalBar  # tqdm is slow to import

    options: dict[str, Any] = dict(
        desc=description, total=total, unit=unit, unit_scale=unit == "B", miniters=1
    )
    if hasattr(ipython(), "kernel"):
        # Another thread's bar could appear in the middle of what the cell is printing.
        show = show and threading.current_thread() is threading.main_thread()
        bar_format = _SEVERAL_STEPS.replace(" {bar:20}", "") if total else _UNKNOWN_TOTAL
        return NotebookBar(ipython().execution_count, bar_format=bar_format, disable=not show, **options)
    show = show and sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    bar_format = {0: _UNKNOWN_TOTAL, 1: "{desc}..."}.get(total, _SEVERAL_STEPS)
    return TerminalBar(bar_format=bar_format, delay=delay, leave=False, disable=not show, **options)
