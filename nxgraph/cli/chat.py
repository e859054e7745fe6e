"""`nxgraph chat`."""

import click


@click.command()
def chat() -> None:
    """Talk to SOURCE in the terminal."""
    raise click.UsageError("this command is not built yet")
