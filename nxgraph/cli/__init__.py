"""The `nxgraph` command: a thin skin on the library."""

import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import Any, NoReturn

import click

from nxgraph.cli.bench import bench
from nxgraph.cli.cache import cache
from nxgraph.cli.check import check
from nxgraph.cli.generate import generate
from nxgraph.cli.neuron import commands as neuron_commands
from nxgraph.errors import Error
from nxgraph.util.importing import leave_out_torch

# These libraries read their variables on import, which is still to come.
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "TF_CPP_MIN_LOG_LEVEL": "3"}


@click.group(
    commands=[generate, check, bench, cache, *neuron_commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="nxgraph")
def nxgraph() -> None:
    """Run language models on XLA. SOURCE is a Hugging Face Hub id or a folder."""


def _say(message: object, *_: Any, **__: Any) -> None:
    click.echo(f"nxgraph: {' '.join(str(message).split())}", err=True)


def run(arguments: Sequence[str]) -> int:
    """The exit code. A failure that the user can cause is one line on standard error."""
    try:
        # Not through click's `main`, which ends silently on a broken pipe and prints more on Ctrl-C.
        with nxgraph.make_context("nxgraph", list(arguments) or ["--help"]) as context:
            nxgraph.invoke(context)
        sys.stdout.flush()
        return 0
    except click.exceptions.Exit as exit:
        return exit.exit_code
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
        return 0
    except click.ClickException as error:
        message, code = error.format_message(), error.exit_code
    except (KeyboardInterrupt, click.Abort):
        message, code = "interrupted", 128 + signal.SIGINT
    except BrokenPipeError:
        message, code = "the output was closed", 141
    except OSError as error:
        message, code = f"{error.filename}: {error.strerror}" if error.filename else str(error), 1
    except MemoryError:
        message, code = "out of memory", 1
    except Error as error:
        message, code = str(error), 1
    _say(message)
    return code


def main() -> NoReturn:
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", category=UserWarning, module="nxgraph")
        warnings.showwarning = _say
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    if sys.argv[1:2] != ["check"]:  # the one command that runs transformers' models
        leave_out_torch()
    code = run(sys.argv[1:])
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # from here Ctrl-C has nothing to tidy
    try:
        sys.stdout.flush()
    except OSError:  # reported already, and Python would do so again as it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)
