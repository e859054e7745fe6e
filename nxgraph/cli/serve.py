"""`nxgraph serve`."""

import click


@click.command()
def serve() -> None:
    """Serve SOURCE behind an OpenAI-compatible API."""
    raise click.UsageError("this command is not built yet")
