"""`nxgraph generate`."""

import contextlib
import fcntl
import functools
import io
import itertools
import os
import stat
import sys
from collections.abc import Callable, Iterator
from dataclasses import asdict
from typing import IO, Any, TextIO

import click

from nxgraph.api.model import Model
from nxgraph.cli import batch, prompt_files
from nxgraph.cli.loading import loaded, take_settings
from nxgraph.cli.options import encoding_option, generation_config_option, load_options, settings_options
from nxgraph.cli.resume import Finished
from nxgraph.cli.startup import skip_torch
from nxgraph.cli.terminal import printable
from nxgraph.errors import Error


@click.command()
@click.argument("source")
@click.option("--prompt", help="Text to continue.")
@click.option("--prompt-file", metavar="FILE", help="A text file that is one prompt. - is standard input.")
@click.option("--messages", metavar="FILE", help="A JSON file with a list of chat messages.")
@click.option("--prompts", metavar="FILE", help="A JSON Lines file with a prompt and settings per line.")
@click.option("--chat", is_flag=True, help="Send text as a user's message, through the chat template.")
@click.option("--system", help="A system message to put first. Implies --chat.")
@encoding_option
@click.option("--output", metavar="FILE", help="Write to this new file instead of standard output.")
@click.option("--resume", is_flag=True, help="Keep the results in --output, and run the rest of --prompts.")
@generation_config_option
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
    resume: bool,
    override_generation_config: dict[str, Any] | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Generate text from SOURCE, a Hub id or a folder."""
    if sum(given is not None for given in (prompt, prompt_file, messages, prompts)) != 1:
        raise click.UsageError("give one of --prompt, --prompt-file, --messages and --prompts")
    if resume and (prompts is None or output is None):
        raise click.UsageError("--resume needs --prompts and --output")
    skip_torch()
    # Loading can take minutes, so whatever can be refused without the model is refused first.
    settings = take_settings(options, is_one_prompt=prompts is None)
    if output is not None and os.path.lexists(output) and not resume:
        advice = "remove it" if prompts is None else "continue it with --resume, remove it"
        raise Error(f"{output} exists already: {advice}, or choose another --output")
    to_prompt = (
        functools.partial(_as_chat, system=system) if chat or system is not None else lambda plain: plain
    )
    load = functools.partial(loaded, source, options, override_generation_config)
    if prompts is not None:
        return _run_file(prompts, encoding, output, resume, load, settings, to_prompt)

    if prompt_file is not None:
        prompt = prompt_files.read_text(prompt_file, encoding)
    model_prompt = to_prompt(prompt if messages is None else prompt_files.read_messages(messages, encoding))
    if isinstance(model_prompt, str) and (settings.get("tools") or settings.get("chat_template_kwargs")):
        raise click.UsageError("--tools and --chat-template-kwargs need --chat or --messages")
    with load() as model:
        generation = model.submit(model_prompt, **settings)
        with _opened_output(output) as results:
            if as_json or settings.keys() & {"logprobs", "prompt_logprobs", "tools"}:
                completion = generation.result()
                timing = {"cached_tokens": completion.cached_tokens, "timing": asdict(completion.timing)}
                results.write(batch.to_json(batch.as_json(completion) | timing))
            else:
                shown = printable if results.isatty() else str
                for piece in generation:
                    print(shown(piece), end="", file=results, flush=True)
            print(file=results, flush=True)


def _run_file(
    prompts: str,
    encoding: str | None,
    output: str | None,
    resume: bool,
    load: Callable[[], contextlib.AbstractContextManager[Model]],
    settings: dict[str, Any],
    to_prompt: Callable[[Any], Any],
) -> None:
    with prompt_files.opened(prompts, encoding) as file, contextlib.ExitStack() as stack:
        existing = output if resume and output is not None and os.path.lexists(output) else None
        if (output is None or existing) and _is_same_file(file, existing or 1):
            raise Error(f"{prompts} is both the input and the output")
        lines = prompt_files.numbered_lines(file)
        if not (first := next(lines, None)):
            raise Error(f"{prompts} has no prompts")
        lines = itertools.chain([first], lines)
        if existing:
            if not os.path.isfile(existing):
                raise Error(f"cannot resume {existing}, which is not a regular file")
            _lock(written := stack.enter_context(open(existing, "r+b")))
            finished = Finished(written, lines)
            job = batch.Job(stack.enter_context(load()), settings, to_prompt, finished.keys)
            finished.require_same_job(job)
            finished.prepare_to_append()
            results: TextIO = stack.enter_context(io.TextIOWrapper(written, "utf-8"))
            lines, tally = itertools.chain(finished.unfinished, lines), finished.tally
        else:
            job = batch.Job(stack.enter_context(load()), settings, to_prompt)
            results, tally = stack.enter_context(_opened_output(output)), batch.Tally()
        batch.run(job, lines, results, tally)
    if tally.failed:
        raise Error(
            f"{prompts}: {tally.failed} of {tally.written} prompts failed, first {tally.first_failure}"
        )


def _as_chat(prompt: Any, system: str | None) -> list[Any]:
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    if not isinstance(messages, list) or not all(isinstance(message, dict) for message in messages):
        raise Error("with --chat or --system, a prompt is text or chat messages")
    if system is None:
        return messages
    if any(message.get("role") == "system" for message in messages):
        raise Error("the messages have a system message already: leave out --system")
    return [{"role": "system", "content": system}, *messages]


def _is_same_file(file: TextIO, other: str | int) -> bool:
    status = os.fstat(file.fileno())
    return stat.S_ISREG(status.st_mode) and os.path.samestat(status, os.stat(other))


def _lock(file: IO[Any]) -> None:
    """Keep a second job from resuming an output that is still being written."""
    with contextlib.suppress(OSError):  # some network file systems have no locks
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise Error(f"another job is still writing {file.name}") from None


@contextlib.contextmanager
def _opened_output(path: str | None) -> Iterator[TextIO]:
    if path is None:
        yield sys.stdout
    else:
        with open(path, "x", encoding="utf-8", errors="backslashreplace") as file:
            _lock(file)
            yield file
