"""Options that several commands share. A command gets only those that the user gave, as keywords."""

import contextlib
import functools
import importlib
import json
import os
import runpy
import sys
from collections.abc import Callable
from typing import Any, TypeAlias, get_args

import click

from nxgraph.api.options import LoadOptions
from nxgraph.api.settings import Settings
from nxgraph.api.text import tools
from nxgraph.cli import prompt_files
from nxgraph.errors import Error
from nxgraph.util import keywords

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


def _pairs(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    """The dict that a repeated KEY=VALUE option spells."""
    pairs: dict[str, str] = {}
    for key, equals, value in (each.partition("=") for each in given):
        if not equals or key in pairs:
            raise click.BadParameter(f"{key} is given twice" if equals else f"{key} is not {option.metavar}")
        pairs[key] = value
    return pairs or None


def _biases(context: click.Context, option: click.Parameter, given: tuple[str, ...]) -> Any:
    pairs = _pairs(context, option, given)
    return pairs and {key: click.FLOAT.convert(value, option, context) for key, value in pairs.items()}


def _file(read: Callable[[str, str | None], Any]) -> dict[str, Any]:
    """The arguments of an option whose value is `read(path, encoding)`."""

    def callback(context: click.Context, option: click.Parameter, path: str | None) -> Any:
        return None if path is None else read(path, context.params.get("encoding"))

    return dict(metavar="FILE", callback=callback)


def _read_schema(given: str, encoding: str | None) -> Any:
    def checked(schema: Any) -> Any:
        if not isinstance(schema, dict):
            raise Error("a JSON schema is one JSON object")
        return schema

    if given.lstrip().startswith("{"):
        return given
    return prompt_files.read_json(given, encoding, checked)


def _read_tools(path: str, encoding: str | None) -> Any:
    return prompt_files.read_json(path, encoding, tools.schemas)


def run_users_code(name: str) -> dict[str, Any]:
    """Run a Python file or import a module, and return its globals."""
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

# It is eager, so that the options that read files know it.
encoding_option = click.option(
    "--encoding", is_eager=True, help="The input's encoding, if it is not Unicode."
)
generation_config_option = click.option(
    "--override-generation-config", type=JsonObject(), help="Replace the checkpoint's values."
)

# What a flag needs beyond its keyword's type and help text.
_SPECIAL: dict[str, dict[str, Any]] = {
    "buckets": dict(type=Numbers()),
    "draft": dict(help="Speculate with auto, self, lookup or a smaller model, or use none."),
    "adapters": dict(
        flag="adapter",
        multiple=True,
        metavar="NAME=SOURCE",
        callback=_pairs,
        help="Load a LoRA adapter for prompts to choose. May be repeated.",
    ),
    "adapter": dict(flag="use-adapter", metavar="NAME", help="The --adapter of prompts that name none."),
    "tokenizer": dict(metavar="SOURCE", help="The folder or Hub id of a tokenizer to use."),
    "compiled": dict(metavar="FOLDER"),
    "logprobs": dict(metavar="N", help="Print JSON with log-probabilities and the top N alternatives."),
    "stop": dict(multiple=True, help="End the text at this string. May be repeated."),
    "prompt_logprobs": dict(metavar="N", help="Print JSON with the same for the prompt's tokens."),
    "stop_token_ids": dict(
        flag="stop-token-id",
        type=int,
        multiple=True,
        metavar="ID",
        help="End at this token. May be repeated.",
    ),
    "logit_bias": dict(
        type=str,
        multiple=True,
        metavar="ID=BIAS",
        callback=_biases,
        help="Add to a token's logit, or ban it with -inf. May be repeated.",
    ),
    "tools": _file(_read_tools)
    | dict(help="A JSON list of the functions that the model may call. Prints JSON."),
    "chat_template_kwargs": dict(type=JsonObject()),
    "json_schema": _file(_read_schema)
    | dict(metavar="FILE|JSON", help="The text is JSON that is valid under this schema."),
    "choices": dict(flag="choice", multiple=True, help="The text is one of these strings. May be repeated."),
    "grammar": _file(prompt_files.read_text),
}


def _flags(declaration: type) -> dict[str, dict[str, Any]]:
    """The arguments of `click.option` for each field of a TypedDict of keywords."""
    flags = {}
    for name, (hint, keyword) in keywords.fields(declaration).items():
        kind = next((kind for kind in (bool, int, float) if kind in (hint, *get_args(hint))), str)
        flags[name] = dict(type=kind, help=keyword.help) | _SPECIAL.get(name, {})
    return flags


LOAD = _flags(LoadOptions)
SETTINGS = {name: flag for name, flag in _flags(Settings).items() if name not in prompt_files.PYTHON_ONLY}


def _options(table: dict[str, dict[str, Any]], names: tuple[str, ...], command: Command) -> Command:
    @functools.wraps(command)
    def with_given(**values: Any) -> Any:
        given = {k: v for k, v in values.items() if k not in names or v not in (None, ())}
        return command(
            **given | ({"draft": None} if "draft" in names and given.get("draft") == "none" else {})
        )

    for name in reversed(names):
        arguments = dict(table[name])
        flag = arguments.pop("flag", name.replace("_", "-"))
        spelling = f"--{flag}/--no-{flag}" if table[name].get("type") is bool else f"--{flag}"
        click.option(spelling, name, default=None, **arguments)(with_given)
    return with_given


def some_load_options(*names: str) -> Callable[[Command], Command]:
    """`--import` and these keywords of `nx.load`."""
    return lambda command: import_option(_options(LOAD, names, command))


load_options = some_load_options(*LOAD)


def some_settings_options(*names: str) -> Callable[[Command], Command]:
    return lambda command: _options(SETTINGS, names, command)


settings_options = some_settings_options(*SETTINGS)
