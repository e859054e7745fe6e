"""What IPython shows of a mistake in a model."""

import json
import os
import re
import subprocess
import sys

import pytest

import nxgraph as nx

MODEL = """
import nxgraph as nx

@nx.architecture("mine")
def mine(cfg, w, ids, cache):
    x = nx.nn.embedding(w["table"], ids, 8, 4)
    {line}
    return x, lambda x: x, cache
"""
MISTAKES = {
    "shapes": ("x = x @ nx.ones((5, 5))", "Error"),
    "own": ("x = x * (1 / 0)", "ZeroDivisionError"),
    "name": ("x = nx.tanhh(x)", "MissingName"),
    "config": ("x = x * cfg.gain", "Error"),
    "mixing": ("x = x - x.mean(0)", "Error"),
}
SHELL = r"""
import contextlib, io, json, sys
from IPython.core.interactiveshell import InteractiveShell

shell, shown = InteractiveShell.instance(colors="nocolor"), {}
output = io.StringIO()
for name, definition in json.loads(sys.argv[1]).items():
    shell.run_cell(definition, store_history=True)
    shown[name] = []
    for cell in ['nx.from_config({"model_type": "mine"})', "%debug"]:
        sys.stdin, start = io.StringIO("p sorted(locals())\nquit\n"), output.tell()
        with contextlib.redirect_stdout(output):
            shell.run_cell(cell, store_history=True)
        shown[name].append(output.getvalue()[start:])
print(json.dumps(shown))
"""


@pytest.fixture(scope="module")
def shown(tmp_path_factory):
    """For each mistake, its traceback and a session of `%debug`."""
    cells = {name: MODEL.format(line=line) for name, (line, _) in MISTAKES.items()}
    settings = {"IPYTHONDIR": str(tmp_path_factory.mktemp("ipython")), "IPY_TEST_SIMPLE_PROMPT": "1"}
    command = [sys.executable, "-c", SHELL, json.dumps(cells)]
    return json.loads(subprocess.check_output(command, env=os.environ | settings, stdin=subprocess.DEVNULL))


@pytest.mark.parametrize("name", MISTAKES)
def test_only_the_users_lines_show(shown, name):
    (line, kind), traceback = MISTAKES[name], shown[name][0]
    assert re.search(f"^--+> .*{re.escape(line)}$", traceback, re.MULTILINE)
    assert f"\n{kind}: " in traceback
    assert os.path.dirname(nx.__file__).removeprefix(os.path.expanduser("~")) not in traceback


@pytest.mark.parametrize("name", ["shapes", "own", "name"])
def test_the_debugger_starts_in_the_users_function(shown, name):
    assert "['cache', 'cfg', 'ids', 'w', 'x']" in shown[name][1]
