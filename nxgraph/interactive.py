"""Keeps a notebook's own bookkeeping from holding models, and so their devices' memory."""

import gc
import sys
import traceback
import weakref
from typing import Any

from nxgraph.generation import Generation
from nxgraph.model import Model
from nxgraph.progress import ipython


def release_leftovers() -> None:
    """Call before loading. IPython keeps every value that a cell showed, and the frames of the last error,
    so a cell that loads a model would otherwise leave one more behind each time it runs."""
    if shell := ipython():
        _weaken_history(shell)
        _clear_frames(getattr(sys, "last_value", None))
        gc.collect()  # a caught error and its frames form a cycle


def _weaken_history(shell: Any) -> None:
    """`Out[3]` and `_` go on working for as long as the user has a name for the model."""
    history = shell.user_ns["_oh"]
    for number, shown in list(history.items()):
        if (weak := _weakened(shown)) is shown:
            continue
        history[number] = weak
        for names in (shell.user_ns, shell.user_ns_hidden, vars(shell.displayhook)):
            names.update(
                {name: weak for name in ("_", "__", "___", f"_{number}") if names.get(name) is shown}
            )


def _weakened(shown: Any) -> Any:
    if type(shown) in (Model, Generation):
        return weakref.proxy(shown)
    if type(shown) in (tuple, list) and any(type(item) in (Model, Generation) for item in shown):
        return type(shown)(map(_weakened, shown))
    return shown


def _clear_frames(last: BaseException | None) -> None:
    errors, seen = [last], set()
    while errors:
        if (error := errors.pop()) is None or id(error) in seen:
            continue
        seen.add(id(error))
        errors += [error.__cause__, error.__context__]
        traceback.clear_frames(error.__traceback__)
        for frame, _ in traceback.walk_tb(error.__traceback__):
            frame.f_locals  # noqa: B018 (before Python 3.13, this refreshes a copy that printing the error made)
