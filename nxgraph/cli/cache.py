"""`nxgraph cache`."""

import time
from collections.abc import Sequence

import click

from nxgraph.backends import disk_cache
from nxgraph.util.units import format_bytes


def _total(entries: Sequence[disk_cache.Entry]) -> str:
    count, size = len(entries), sum(entry.size for entry in entries)
    return f"{count} program{'' if count == 1 else 's'}, {format_bytes(size)}"


@click.group()
def cache() -> None:
    """List or clear the compiled programs on disk."""


@cache.command("list")
def list_entries() -> None:
    """Show each program, the last used first."""
    entries, bound = disk_cache.entries(), disk_cache.bound()
    for entry in entries:
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry.used))
        click.echo(f"{entry.path.name[:12]}  {used}  {format_bytes(entry.size):>8}  {entry.name}")
    click.echo(f"{_total(entries)} of at most {format_bytes(bound)}, in {disk_cache.folder()}")


@cache.command()
def clear() -> None:
    """Remove every program. Each is compiled again when it is next needed."""
    click.echo(f"removed {_total(disk_cache.clear())}, from {disk_cache.folder()}")
