"""`nxgraph chat`."""

import contextlib
import os
import sys
from typing import Any

import click

from nxgraph.cli import prompt_files
from nxgraph.cli.conversation import Conversation
from nxgraph.cli.errors import print_line
from nxgraph.cli.loading import loaded, take_settings
from nxgraph.cli.options import (
    SETTINGS,
    encoding_option,
    generation_config_option,
    load_options,
    some_settings_options,
)
from nxgraph.cli.startup import skip_torch
from nxgraph.cli.terminal import printable
from nxgraph.errors import Error

_CLEAR = "/clear"
_KEYS = f"Ctrl-C stops an answer, Ctrl-D leaves, Alt-Enter adds a line, and {_CLEAR} starts afresh."


@click.command()
@click.argument("source")
@click.option("--system", help="A system message to put first.")
@encoding_option
@generation_config_option
@some_settings_options(*(name for name in SETTINGS if name not in ("tools", "logprobs", "prompt_logprobs")))
@load_options
def chat(
    source: str,
    system: str | None,
    encoding: str | None,
    override_generation_config: dict[str, Any] | None,
    **options: Any,
) -> None:
    """Talk to SOURCE in the terminal. If the input is piped, each line is a message."""
    skip_torch()
    settings = take_settings(options, is_one_prompt=True)
    with loaded(source, options, override_generation_config) as model:
        conversation = Conversation(model, system, settings)
        if os.isatty(0):
            _talk(conversation)
        else:
            _answer_lines(conversation, encoding)


def _talk(conversation: Conversation) -> None:
    from prompt_toolkit import PromptSession
    from prompt_toolkit.key_binding import KeyBindings
    from prompt_toolkit.output import create_output

    keys = KeyBindings()
    keys.add("escape", "enter")(lambda event: event.current_buffer.newline(copy_margin=False))
    output = create_output(sys.stdout if sys.stdout.isatty() else sys.stderr)
    session: PromptSession[str] = PromptSession("> ", key_bindings=keys, output=output)
    click.echo(_KEYS, err=True)
    while True:
        with contextlib.suppress(KeyboardInterrupt):
            try:
                _answer(conversation, session.prompt())
            except EOFError:
                return
            except Error as error:
                print_line(error)


def _answer_lines(conversation: Conversation, encoding: str | None) -> None:
    with prompt_files.opened("-", encoding) as file:
        for number, line in prompt_files.numbered_lines(file):
            try:
                _answer(conversation, prompt_files.decoded(line))
            except Error as error:
                raise Error(f"line {number}: {error}") from None


def _answer(conversation: Conversation, question: str) -> None:
    """Stream the answer, and its reasoning on standard error. The conversation keeps what was shown."""
    if question.strip() == _CLEAR:
        conversation.clear()
    if question.strip() in ("", _CLEAR):
        return
    generation, shown, is_reasoning = conversation.ask(question), "", False
    try:
        for delta in generation.deltas():
            if delta.reasoning:
                click.secho(printable(delta.reasoning), nl=False, err=True, dim=True)
                is_reasoning = True
            if delta.content:
                if is_reasoning:
                    click.echo(err=True)
                shown, is_reasoning = shown + delta.content, False
                print(printable(delta.content), end="", flush=True)
    finally:
        generation.cancel()
        if shown:
            conversation.add(question, shown)
        print(flush=True)
    if (completion := generation.result()).finish_reason == "length":
        print_line(f"the answer was cut off after {len(completion.tokens)} tokens")
