"""Starts a command sooner by keeping transformers from importing torch, which takes seconds."""

import sys

import click

from nxgraph.util.importing import import_transformers

OWN_PROCESS = object()  # click's context object when the command line is all that the process runs


def import_transformers_without_torch() -> None:
    """transformers then has no models for as long as the process lives. torch can still be imported later."""
    if "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import_transformers()
        finally:
            del sys.modules["torch"]


def skip_torch() -> None:
    """A command that runs no transformers model calls this before it reads a config."""
    if click.get_current_context().obj is OWN_PROCESS:
        import_transformers_without_torch()
