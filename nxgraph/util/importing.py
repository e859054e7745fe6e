"""Importing the large libraries, which is most of the time that a small model takes to load."""

import contextlib
import functools
import logging
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

_without_torch = False


def leave_out_torch() -> None:
    """Spare transformers its import of torch, which takes seconds.

    It then has no models for as long as the process lives, so only the command line calls this.
    """
    global _without_torch
    _without_torch = True


def _is_relevant(record: logging.LogRecord) -> bool:
    """On import without torch, transformers says that no model will work. Ours do."""
    return "PyTorch was not found" not in record.getMessage()


@functools.cache
def import_transformers() -> Any:
    with contextlib.ExitStack() as undo:
        logging.getLogger("transformers").addFilter(_is_relevant)
        undo.callback(logging.getLogger("transformers").removeFilter, _is_relevant)
        if _without_torch and "torch" not in sys.modules:
            sys.modules["torch"] = None  # type: ignore[assignment]
            undo.callback(sys.modules.pop, "torch")
        import transformers
        import transformers.models.auto.configuration_auto
    return transformers


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Undo draws from numpy's global generator, which the user may have seeded."""
    state = np.random.get_state(legacy=False)
    try:
        yield
    finally:
        np.random.set_state(state)
