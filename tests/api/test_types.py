"""What type checkers, `help` and tab completion know about the API."""

import inspect
import pydoc
import re
import subprocess
import sys
import tomllib
from pathlib import Path
from typing import get_args

import pytest
from folders import CONFIG
from IPython.core.completer import IPCompleter, provisionalcompleter

import nxgraph as nx
from nxgraph import backends
from nxgraph.api import options
from nxgraph.api.settings import Settings
from nxgraph.backends.neuron import bundle

ROOT = Path(__file__).parents[2]
# mypy must flag exactly the lines that end with an error code.
SNIPPET = """
from typing import assert_type
import numpy as np
import nxgraph as nx
from nxgraph.api.jit import Jitted
from nxgraph.graph.dtypes import Array

model = nx.load("x", dtype="bfloat16", backend="cpu", quantize="int8", draft="lookup", buckets=[64])
nx.from_config({}, seed=1, dtype=nx.bfloat16)
chat = [{"role": "user", "content": "x"}]
assert_type(model.generate("x", top_k=5, stop="y"), nx.Completion)
assert_type(model.generate([1, 2]), nx.Completion)
assert_type(model.generate(chat), nx.Completion)
assert_type(model.generate(["x", "y"], seed=np.arange(2)), list[nx.Completion])
assert_type(model.generate([chat, "x", [1]], temperature=[0.7, 0, None]), list[nx.Completion])
assert_type(model.generate("x", return_errors=True), nx.Completion | nx.Error)
assert_type(model.generate([[1], [2]], return_errors=True), list[nx.Completion | nx.Error])
model.generate(np.arange(3)).text
assert_type(model.submit(chat, seed=1).result(), nx.Completion)
assert_type(model.logits("x"), Array)
assert_type(model.logits(["x"]), list[Array])
assert_type(model.score(chat), Array)
assert_type(model.score([chat]), list[Array])
assert_type(model.hidden_states([1]), Array)
assert_type(model.hidden_states([[1]]), list[Array])
assert_type(nx.jit(abs), Jitted)
assert_type(nx.jit(tp=2)(abs), Jitted)
assert_type(nx.__version__, str)

model.generate("x").txet  # attr-defined
model.generate(["x"]).text  # attr-defined
model.generate("x", return_errors=True).text  # union-attr
model.generate("x", temprature=1)  # call-overload
model.stream("x", top_k="5")  # arg-type
nx.load("x", dtype="bf16")  # arg-type
nx.load("x", quantize="int7")  # arg-type
nx.from_config({}, max_len=8)  # call-arg
nx.sofplus  # attr-defined
nx.nn.sofmax  # attr-defined
nx.ones(2).rehsape  # attr-defined
nx.jit(abs, backend="tpu")  # call-overload
"""


def test_mypy_flags_mistakes_and_nothing_else(tmp_path):
    (file := tmp_path / "snippet.py").write_text(SNIPPET)
    # Running in the repository shares the cache of its own type check.
    run = subprocess.run([sys.executable, "-m", "mypy", file], cwd=ROOT, capture_output=True, text=True)
    found = set(re.findall(r"snippet\.py:(\d+): error: .*\[([a-z-]+)\]$", run.stdout, re.MULTILINE))
    lines = enumerate(SNIPPET.splitlines(), 1)
    assert found == {(str(n), line.split("  # ")[1]) for n, line in lines if "  # " in line}, run.stdout


@pytest.fixture(scope="module")
def namespace():
    with nx.from_config(CONFIG) as model:
        yield {"nx": nx, "model": model}


@pytest.mark.parametrize(
    "name", ["model.generate", "model.submit", "model.stream", "nx.load", "nx.from_config"]
)
def test_help_and_tab_show_every_keyword(namespace, name):
    function = eval(name, namespace)
    keywords = (Settings if name.startswith("model") else options.LoadOptions).__annotations__.keys()
    assert keywords <= inspect.signature(function).parameters.keys()
    shown = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert all(re.search(rf"^ +{keyword}: \S.+\.$", shown, re.MULTILINE) for keyword in keywords)

    completer, line = IPCompleter(namespace=namespace), f"{name}('x', "
    completer.disable_matchers = ["IPCompleter.magic_matcher", "IPCompleter.custom_completer_matcher"]
    with provisionalcompleter():
        offered = {completion.text for completion in completer.completions(line, len(line))}
    assert {f"{keyword}=" for keyword in keywords} <= offered


def test_an_unknown_keyword_gets_a_suggestion(namespace):
    with pytest.raises(nx.Error, match="unknown option 'max_lenght': did you mean max_length"):
        nx.load("x", max_lenght=8)
    with pytest.raises(nx.Error, match=r"no option 'hidden_size'.* belong in its config"):
        nx.from_config(CONFIG, hidden_size=8)
    with pytest.raises(nx.Error, match="unknown setting 'temprature': did you mean temperature"):
        namespace["model"].generate([1], temprature=1)


def test_repeated_names_agree():
    assert get_args(options.BackendName) == backends.NAMES
    assert set(bundle.OPTIONS) == {"tp", *options.ProgramOptions.__annotations__}
    assert inspect.signature(nx.jit).parameters.keys() == {"function", *options.DeviceOptions.__annotations__}
    assert nx.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    in_manual = re.findall(r"^\| `([a-z_]+)` \|", (ROOT / "docs/generation.md").read_text(), re.MULTILINE)
    assert set(in_manual) == {*options.LoadOptions.__annotations__, *Settings.__annotations__}
