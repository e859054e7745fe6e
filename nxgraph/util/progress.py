"""Progress bars for terminals and notebooks. They stay out of pipes."""

import os
import sys
from typing import Any

# The formats for an unknown total, for a single step and for several steps.
_FORMATS = (
    "{desc} {n_fmt} [{elapsed}, {rate_fmt}{postfix}]",
    "{desc}...",
    "{desc} {bar:20} {n_fmt}/{total_fmt} [{elapsed}<{remaining}, {rate_fmt}{postfix}]",
)


def ipython() -> Any:
    """The IPython shell that runs this process, if there is one."""
    return sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None


def progress_bar(description: str, total: int, unit: str, *, delay: float = 0, show: bool = True) -> Any:
    """A tqdm bar that vanishes when it closes. A `total` of 0 is unknown.

    With `delay`, it appears at the first update after that many seconds.
    """
    from nxgraph.util.progress_bars import NotebookBar, TerminalBar  # tqdm is slow to import

    in_notebook = hasattr(ipython(), "kernel")
    in_terminal = sys.stderr is not None and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
    return (NotebookBar if in_notebook else TerminalBar)(
        desc=description,
        total=total,
        unit=unit,
        unit_scale=unit == "B",
        bar_format=_FORMATS[min(total, 2)],
        delay=delay,
        leave=False,
        disable=not (show and (in_notebook or in_terminal)),
    )
