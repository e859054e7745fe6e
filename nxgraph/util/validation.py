"""Checks on the values that users pass."""

import functools
import math
import numbers
import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from nxgraph.errors import Error


def _span(least: float, most: float) -> str:
    return f"of at least {least}" if most == math.inf else f"from {least} to {most}"


def whole_number(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise Error(f"{name} must be a whole number {_span(least, most)}, not {value!r}")
    return int(value)


def count_up_to(most: int) -> Callable[[str, Any], int]:
    """A check for a whole number from 1 to `most`."""
    return functools.partial(whole_number, least=1, most=most)


def boolean(name: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise Error(f"{name} must be True or False, not {value!r:.80}")
    return bool(value)


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    if not isinstance(value, str) or value not in choices:
        raise Error(f"unknown {name} {value!r:.80}: choose from {', '.join(choices)}")
    return value


def folder_path(name: str, value: Any) -> Path:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise Error(f"{name} must be the path of a folder, not {value!r:.80}")
    return Path(os.path.expanduser(value))


def from_environment(name: str, least: int, most: float = math.inf) -> int | None:
    """The whole number in an environment variable, or None if it is not set."""
    given = os.environ.get(name)
    return whole_number(name, int(given) if given.isdecimal() else given, least, most) if given else None


def real_number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and abs(value) < 1e308 and least <= value <= most):
        raise Error(f"{name} must be a number {_span(least, most)}, not {value!r}")
    return float(value)
