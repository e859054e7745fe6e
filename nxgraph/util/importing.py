"""Importing the large libraries, which is most of the time that a small model takes to load."""

import contextlib
import functools
import logging
from collections.abc import Iterator
from typing import Any

import numpy as np


def _is_relevant(record: logging.LogRecord) -> bool:
    """On import without torch, transformers says that no model will work. Ours do."""
    return "PyTorch was not found" not in record.getMessage()


@functools.cache
def import_transformers() -> Any:
    logger = logging.getLogger("transformers")
    logger.addFilter(_is_relevant)
    try:
        import transformers
        import transformers.models.auto.configuration_auto
    finally:
        logger.removeFilter(_is_relevant)
    return transformers


@contextlib.contextmanager
def keeping_random_state() -> Iterator[None]:
    """Undo draws from numpy's global generator, which the user may have seeded."""
    state = np.random.get_state(legacy=False)
    try:
        yield
    finally:
        np.random.set_state(state)
