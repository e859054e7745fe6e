"""Options that several commands share. A command gets only those that the user gave, as keywords."""

import contextlib
import functools
import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any, TypeAlias

import click

from nxgraph import quant

Command: TypeAlias = Callable[..., Any]


class Numbers(click.ParamType):  # type: ignore[type-arg]
    name = "n,n,..."

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> list[int]:
        return [click.INT.convert(part, param, ctx) for part in value.split(",")]


class JsonObject(click.ParamType):  # type: ignore[type-arg]
    name = "json"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> dict[str, Any]:
        with contextlib.suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(value), dict):
                return found
        self.fail(f"{value!r:.80} is not a JSON object", param, ctx)


def run_users_code(name: str) -> dict[str, Any]:
    """The globals of a Python file or a module."""
    try:
        if not name.endswith(".py"):
            return vars(importlib.import_module(name))
        sys.path.append(os.path.dirname(os.path.abspath(name)))  # so that it can import its neighbours
        return runpy.run_path(name)
    except Exception as error:
        raise click.ClickException(f"cannot import {name}: {type(error).__name__}: {error}") from error


import_option = click.option(
    "--import",
    multiple=True,
    expose_value=False,
    callback=lambda _context, _option, names: [run_users_code(name) for name in names],
    metavar="FILE.py",
    help="Run a Python file, or import a module, that registers an architecture. May be repeated.",
)

LOAD: dict[str, dict[str, Any]] = {
    "backend": dict(help="auto, cpu, gpu, neuron or torch-xla."),
    "tp": dict(type=int, help="Devices to split the model over."),
    "dtype": dict(help="Compute type: float32, bfloat16 or float16."),
    "quantize": dict(help=f"{' or '.join(quant.names())}, to quantise the weights as they load."),
    "draft": dict(help="Speculate with 'lookup', or with a smaller model."),
    "max_length": dict(type=int, help="Most tokens in one sequence."),
    "max_batch": dict(type=int, help="Most sequences in one step."),
    "buckets": dict(type=Numbers(), help="Sequence lengths to compile for."),
    "kv_tokens": dict(type=int, help="The KV cache's capacity."),
    "compiled": dict(metavar="FOLDER", help="Programs from `nxgraph compile`."),
    "revision": dict(help="A branch, tag or commit on the Hub."),
    "kernels": dict(type=bool, help="--no-kernels runs the portable path."),
    "prefix_reuse": dict(type=bool, help="--no-prefix-reuse prefills every prompt in full."),
}

SETTINGS: dict[str, dict[str, Any]] = {
    "max_new_tokens": dict(type=int, help="Most tokens to generate."),
    "min_new_tokens": dict(type=int, help="Tokens before an EOS may come."),
    "temperature": dict(type=float, help="0 is greedy."),
    "top_k": dict(type=int, help="Sample among the k likeliest tokens; 0 is off."),
    "top_p": dict(type=float, help="Sample among the likeliest tokens with this total probability."),
    "min_p": dict(type=float, help="Drop tokens below this fraction of the likeliest's probability."),
    "repetition_penalty": dict(type=float, help="Above 1, discourages tokens seen already."),
    "seed": dict(type=int, help="Makes sampling repeatable."),
    "logprobs": dict(type=int, metavar="N", help="Print JSON with log-probabilities and the top N."),
    "stop": dict(multiple=True, help="End at this string. May be repeated."),
}


def _options(table: dict[str, dict[str, Any]], names: tuple[str, ...], command: Command) -> Command:
    @functools.wraps(command)
    def with_given(**values: Any) -> Any:
        return command(**{k: v for k, v in values.items() if k not in names or v not in (None, ())})

    for name in reversed(names):
        flag = name.replace("_", "-")
        spelling = f"--{flag}/--no-{flag}" if table[name].get("type") is bool else f"--{flag}"
        click.option(spelling, default=None, **table[name])(with_given)
    return with_given


def some_load_options(*names: str) -> Callable[[Command], Command]:
    """`--import` and these keywords of `nx.load`."""
    return lambda command: import_option(_options(LOAD, names, command))


load_options = some_load_options(*LOAD)


def settings_options(command: Command) -> Command:
    return _options(SETTINGS, tuple(SETTINGS), command)
