"""Checks on the numbers that users pass."""

import math
import numbers
import os
from typing import Any

from nxgraph.errors import Error


def _span(least: float, most: float) -> str:
    return f"of at least {least}" if most == math.inf else f"from {least} to {most}"


def whole_number(name: str, value: Any, least: int, most: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise Error(f"{name} must be a whole number {_span(least, most)}, not {value!r}")
    return int(value)


def from_environment(name: str, least: int, most: float = math.inf) -> int | None:
    """The whole number in a variable, if it is set."""
    given = os.environ.get(name)
    return whole_number(name, int(given) if given.isdecimal() else given, least, most) if given else None


def real_number(name: str, value: Any, least: float, most: float = math.inf) -> float:
    real = isinstance(value, numbers.Real) and not isinstance(value, bool)
    if not (real and abs(value) < 1e308 and least <= value <= most):
        raise Error(f"{name} must be a number {_span(least, most)}, not {value!r}")
    return float(value)
