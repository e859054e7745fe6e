"""`nxgraph generate`."""

import contextlib
import functools
import itertools
import json
import os
import stat
import sys
from collections.abc import Iterator
from typing import Any, TextIO

import click

from nxgraph.cli import batch, prompt_files
from nxgraph.cli.options import SETTINGS, load_options, settings_options
from nxgraph.errors import Error
from nxgraph.loading import load
from nxgraph.settings import for_prompts, stop_strings


@click.command()
@click.argument("source")
@click.option("--prompt", help="Text to continue.")
@click.option("--prompt-file", metavar="FILE", help="A text file that is one prompt. - is standard input.")
@click.option("--messages", metavar="FILE", help="A JSON file with a list of chat messages.")
@click.option("--prompts", metavar="FILE", help="A JSON Lines file with a prompt and its settings a line.")
@click.option("--chat", is_flag=True, help="Send text as a user's message, through the chat template.")
@click.option("--system", help="A system message to put first. Implies --chat.")
@click.option("--encoding", help="The input file's encoding, if it is not Unicode.")
@click.option("--output", metavar="FILE", help="Write to this new file instead of standard output.")
@click.option("--json", "as_json", is_flag=True, help="Print one prompt's result as JSON.")
@settings_options
@load_options
def generate(
    source: str,
    prompt: str | None,
    prompt_file: str | None,
    messages: str | None,
    prompts: str | None,
    chat: bool,
    system: str | None,
    encoding: str | None,
    output: str | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Generate text from SOURCE, a Hub id or a folder."""
    if sum(given is not None for given in (prompt, prompt_file, messages, prompts)) != 1:
        raise click.UsageError("give one of --prompt, --prompt-file, --messages and --prompts")
    # Loading can take minutes, so whatever can be refused without the model is refused first.
    settings = {name: options.pop(name) for name in SETTINGS if name in options}
    for_prompts(settings, {}, [0])
    stop_strings(settings.get("stop"))
    if output is not None and os.path.lexists(output):
        raise Error(f"{output} exists already: remove it, or choose another --output")
    dress = functools.partial(_as_chat, system=system) if chat or system is not None else lambda plain: plain

    if prompts is not None:
        with prompt_files.opened(prompts, encoding) as file:
            if output is None and _is_standard_output(file):
                raise Error(f"{prompts} is both the input and the output")
            lines = prompt_files.numbered_lines(file)
            if not (first := next(lines, None)):
                raise Error(f"{prompts} has no prompts")
            with load(source, **options) as model, _opened_output(output) as results:
                batch.run(model, itertools.chain([first], lines), results, settings, dress)
        return

    if prompt_file is not None:
        prompt = prompt_files.read_text(prompt_file, encoding)
    only = dress(prompt if messages is None else prompt_files.read_messages(messages, encoding))
    with load(source, **options) as model:
        generation = model.submit(only, **settings)
        with _opened_output(output) as results:
            if as_json or "logprobs" in settings:
                results.write(json.dumps(batch.as_json(generation.result()), ensure_ascii=False))
            else:
                for piece in generation:
                    print(piece, end="", file=results, flush=True)
            print(file=results, flush=True)


def _as_chat(prompt: Any, system: str | None) -> list[Any]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise Error("with --chat or --system, a prompt is text or chat messages")
    if system is None:
        return messages
    if any(message.get("role") == "system" for message in messages):
        raise Error("the messages have a system message already: leave out --system")
    return [{"role": "system", "content": system}, *messages]


def _is_standard_output(file: TextIO) -> bool:
    status = os.fstat(file.fileno())
    return stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.fstat(1))


@contextlib.contextmanager
def _opened_output(path: str | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
    else:
        with open(path, "x", encoding="utf-8", errors="backslashreplace") as file:
            yield file
