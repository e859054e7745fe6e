"""`nxgraph check`."""

from typing import Any

import click

from nxgraph.checks.check import check as run_check
from nxgraph.cli.options import LOAD, run_users_code, some_load_options
from nxgraph.errors import Error


def _reference(name: str) -> Any:
    where, _, function = name.rpartition(":")
    if not where:
        raise click.UsageError("--reference is FILE.py:FUNCTION or MODULE:FUNCTION")
    if not callable(build := run_users_code(where).get(function)):
        raise Error(f"{where} has no function {function!r}")
    return build()


@click.command()
@click.argument("source")
@click.option("--prompt", help="A text to compare on, before the built-in one.")
@click.option("--reference", metavar="FILE.py:FUNCTION", help="Returns the torch module to compare with.")
@click.option("--tp", type=int, default=2, show_default=True, help="Devices for the sharded comparison.")
@some_load_options(*[name for name in LOAD if name != "tp"])
def check(source: str, reference: str | None, **options: Any) -> None:
    """Compare SOURCE with transformers, and name the first part of a layer that departs."""
    report = run_check(source, reference=None if reference is None else _reference(reference), **options)
    click.echo(report)
    if report.first_departure is not None:
        raise Error(f"mismatch, first at {report.first_module}")
    if not report.ok:
        raise Error(f"cannot tell: {report.doubts[0]}")
