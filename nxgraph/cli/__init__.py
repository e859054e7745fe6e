"""The `nxgraph` command: a thin layer over the library."""

import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from typing import NoReturn

import click

from nxgraph.cli import errors, startup
from nxgraph.cli.bench import bench
from nxgraph.cli.cache import cache
from nxgraph.cli.chat import chat
from nxgraph.cli.check import check
from nxgraph.cli.doctor import doctor
from nxgraph.cli.generate import generate
from nxgraph.cli.neuron import commands as neuron_commands
from nxgraph.cli.serve import serve

# These libraries read their variables when they are imported, which happens later.
_QUIET = {"TRANSFORMERS_VERBOSITY": "error", "HF_HUB_VERBOSITY": "error", "TF_CPP_MIN_LOG_LEVEL": "3"}
# Imports make many objects and little garbage. Python's default would scan them all several times.
_OBJECTS_PER_COLLECTION = 200_000


@click.group(
    cls=errors.Group,
    commands=[generate, chat, serve, check, bench, cache, doctor, *neuron_commands],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="nxgraph")
def nxgraph() -> None:
    """Run language models on XLA. SOURCE is a Hugging Face Hub id or a folder."""


def run(arguments: Sequence[str], *, own_process: bool = False) -> int:
    """Run a command and return its exit code."""
    try:
        nxgraph.main(list(arguments), "nxgraph", obj=startup.OWN_PROCESS if own_process else None)
    except SystemExit as exit:
        if not isinstance(exit.code, int):
            raise
        return exit.code


def main() -> NoReturn:
    gc.set_threshold(_OBJECTS_PER_COLLECTION)
    startup.raise_open_file_limit()
    for name, value in _QUIET.items():
        os.environ.setdefault(name, value)
    if not sys.warnoptions:
        warnings.simplefilter("ignore")
        warnings.filterwarnings("default", category=UserWarning, module="nxgraph")
        warnings.showwarning = errors.print_line
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")
    code = run(sys.argv[1:], own_process=True)
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # From here on, Ctrl-C has nothing to clean up.
    try:
        sys.stdout.flush()
    except OSError:  # It has been reported, and Python would report it again on exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    gc.freeze()  # Python would scan every object again on its way out.
    sys.exit(code)
