"""Keyword arguments that are declared once, as the fields of a TypedDict.

Each field is `Annotated[type, Keyword(...)]`. Type checkers read it through `**options: Unpack[...]`. The
run-time checks, `help`, tab completion and the command line's flags all read the `Keyword`.
"""

import difflib
import inspect
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, TypeVar, cast

from nxgraph.errors import Error

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")


class Keyword(NamedTuple):
    """`check(name, value)` raises `Error` for a bad value, and returns a good one in its normal form."""

    help: str
    check: Callable[[str, Any], Any] | None = None
    default: Any = None


def fields(declaration: type) -> dict[str, tuple[Any, Keyword]]:
    """The type and the `Keyword` of each field."""
    hints = declaration.__annotations__
    return {name: (hint.__origin__, hint.__metadata__[0]) for name, hint in hints.items()}


def select(declaration: type[T], values: Mapping[str, Any]) -> T:
    """The entries of `values` that are fields of this TypedDict."""
    return cast(T, {name: value for name, value in values.items() if name in declaration.__annotations__})


def require_known(declaration: type, names: Iterable[str], problem: str, advice: str = "") -> None:
    """Raise for an unknown name. The message suggests a similar one, or gives `advice`, or lists them all."""
    known = declaration.__annotations__
    for name in names:
        if name not in known:
            similar = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {similar[0]}?" if similar else advice or f"there are {', '.join(known)}"
            raise Error(f"{problem} {name!r}: {hint}")


def checked(declaration: type[T], values: Mapping[str, Any]) -> T:
    """Every field, with its checked value or its default."""
    result = {}
    for name, (_, keyword) in fields(declaration).items():
        value = values.get(name, keyword.default)
        result[name] = keyword.check(name, value) if keyword.check and value is not keyword.default else value
    return cast(T, result)


def documented(declaration: type) -> Callable[[F], F]:
    """Show the fields in a function's signature, in place of its `**keywords`, and in its docstring."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        lines = [inspect.cleandoc(function.__doc__ or ""), "", "Keyword Args:"]
        for name, (hint, keyword) in fields(declaration).items():
            if name not in signature.parameters:
                kind = inspect.Parameter.KEYWORD_ONLY
                parameters.append(inspect.Parameter(name, kind, default=keyword.default, annotation=hint))
                lines.append(f"    {name}: {keyword.help}")
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join(lines)
        return function

    return decorate
