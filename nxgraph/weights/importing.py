"""Importing transformers, which is most of the time that a small model takes to load."""

import contextlib
import functools
import gc
import logging
import sys
import warnings
from collections.abc import Iterator
from typing import Any

_without_torch = False


def leave_out_torch() -> None:
    """Spare transformers its import of torch, which takes seconds.

    It then has no models for as long as the process lives, so this is for commands, not for the library.
    """
    global _without_torch
    _without_torch = True


def _is_news(record: logging.LogRecord) -> bool:
    return "PyTorch was not found" not in record.getMessage()


def import_tqdm() -> None:
    """Call before the Hub's library imports it: in a notebook it asks for widgets, which we never use."""
    with warnings.catch_warnings(action="ignore"):
        import tqdm.auto  # noqa: F401


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """Loading imports large libraries, and collecting garbage meanwhile takes a fifth of its time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@functools.cache
@collector_paused()
def import_transformers() -> Any:
    import_tqdm()
    with contextlib.ExitStack() as undo:
        logging.getLogger("transformers").addFilter(_is_news)
        undo.callback(logging.getLogger("transformers").removeFilter, _is_news)
        if _without_torch and "torch" not in sys.modules:
            sys.modules["torch"] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, "torch")
        import transformers
        import transformers.models.auto.configuration_auto
    return transformers
