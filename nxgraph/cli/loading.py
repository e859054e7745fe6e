"""What the commands that generate do before their first prompt."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import click

from nxgraph.api.loading import load
from nxgraph.api.model import Model
from nxgraph.api.settings import check
from nxgraph.api.text.chat_template import variables_from
from nxgraph.checkpoint.generation_config import require_supported
from nxgraph.cli.options import SETTINGS


def take_settings(options: dict[str, Any], *, is_one_prompt: bool) -> dict[str, Any]:
    """Remove the settings from `options` and check them. That comes first, as loading can take minutes."""
    settings = {name: options.pop(name) for name in SETTINGS if name in options}
    check(settings)
    variables_from(settings.get("tools"), settings.get("chat_template_kwargs"))
    chosen, adapters = settings.get("adapter"), options.get("adapters", {})
    if chosen is not None and chosen not in adapters:
        raise click.UsageError(f"--use-adapter {chosen} needs --adapter {chosen}=SOURCE")
    if chosen is None and adapters and is_one_prompt:
        warnings.warn("the base model answers, as no --use-adapter NAME chooses an adapter", stacklevel=1)
    return settings


@contextlib.contextmanager
def loaded(source: str, options: Mapping[str, Any], overrides: Mapping[str, Any] | None) -> Iterator[Model]:
    """The model, with `overrides` in its generation config."""
    with load(source, **options) as model:
        model.generation_config |= overrides or {}
        require_supported(model.generation_config, samples=True)  # or every prompt would fail alike
        yield model
