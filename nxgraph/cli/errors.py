"""Turns every failure that a user can cause into a click exception that prints as one line."""

import contextlib
import signal
import sys
from collections.abc import Iterator
from typing import Any

import click

from nxgraph.cli.terminal import printable
from nxgraph.errors import Error


def print_line(message: object, *_: Any, **__: Any) -> None:
    """Print a message on standard error. It also serves as `warnings.showwarning`."""
    click.echo(f"nxgraph: {printable(' '.join(str(message).split()))}", err=True)


class _Failure(click.ClickException):
    def __init__(self, message: str, exit_code: int = 1) -> None:
        super().__init__(message)
        self.exit_code = exit_code  # type: ignore[misc]

    def show(self, file: object = None) -> None:
        print_line(self.message)


@contextlib.contextmanager
def _as_failure() -> Iterator[None]:
    try:
        yield
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        raise click.exceptions.Exit from None
    except click.ClickException as error:
        raise _Failure(error.format_message(), error.exit_code) from None
    except (KeyboardInterrupt, click.Abort):
        raise _Failure("interrupted", 128 + signal.SIGINT) from None
    except BrokenPipeError:
        raise _Failure("the output was closed", 128 + signal.SIGPIPE) from None
    except OSError as error:
        raise _Failure(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from None
    except MemoryError:
        raise _Failure("out of memory") from None
    except Error as error:
        raise _Failure(str(error)) from None


class Group(click.Group):
    """Translates errors while parsing and while running. click's `main` then prints them and exits."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        with _as_failure():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        with _as_failure():
            return super().invoke(ctx)
