"""`nxgraph bench`."""

import json
import warnings
from typing import Any

import click

from nxgraph.api.loading import from_config, load
from nxgraph.cli.options import load_options
from nxgraph.cli.startup import skip_torch
from nxgraph.cli.workloads import WORKLOADS, measure


@click.command()
@click.argument("source")
@click.option(
    "--workload", "names", type=click.Choice(WORKLOADS), multiple=True, help="Only this. May be repeated."
)
@click.option("--rounds", type=click.IntRange(1), default=3, help="Timed rounds to take the median of.")
@click.option("--random-weights", is_flag=True, help="Read only the config.")
@click.option("--json", "as_json", is_flag=True, help="Print a line of JSON for each workload.")
@load_options
def bench(
    source: str, names: tuple[str, ...], rounds: int, random_weights: bool, as_json: bool, **options: Any
) -> None:
    """Measure how many tokens per second SOURCE prefills and decodes, with no draft."""
    skip_torch()
    if options.get("draft"):
        warnings.warn("bench ignores --draft, since its prompts are random ids", stacklevel=1)
    options["draft"] = None
    with from_config(source, **options) if random_weights else load(source, **options) as model:
        for result in measure(model, names or tuple(WORKLOADS), rounds=rounds):
            speed = result.tokens_per_second
            figure = "beyond the model's limits" if speed is None else f"{speed:9.1f} tokens/s"
            click.echo(json.dumps(result._asdict()) if as_json else f"{result.title:<36}{figure}")
