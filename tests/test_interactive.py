"""Progress bars, and running a cell again."""

import contextlib
import gc
import io
import os
import re
import sys
import weakref

import pytest
from folders import CONFIG, weights

import nxgraph as nx
from nxgraph.progress import progress_bar

LOAD = """
model = nx.from_config(dict(
    model_type="llama", vocab_size=50, hidden_size=16, intermediate_size=16, num_hidden_layers=1,
    num_attention_heads=2, max_position_embeddings=32,
))
track(model)
"""


class Terminal(io.StringIO):
    def isatty(self):
        return True


def drawn_on(stream, total=3, **options):
    with contextlib.redirect_stderr(stream), progress_bar("Compiling", total, "program", **options) as bar:
        bar.update()
        bar.refresh()
    return stream.getvalue()


def test_bars_stay_out_of_pipes_and_dumb_terminals(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    assert drawn_on(io.StringIO()) == drawn_on(Terminal(), show=False) == ""
    monkeypatch.setenv("TERM", "dumb")
    assert drawn_on(Terminal()) == ""


@pytest.mark.parametrize(("total", "text"), [(3, " 1/3 ["), (1, "Compiling..."), (0, "Compiling 1 [")])
def test_a_bar_leaves_the_terminals_line_as_it_was(monkeypatch, total, text):
    monkeypatch.setenv("TERM", "xterm")
    drawn = drawn_on(Terminal(), total)
    *frames, last = drawn.split("\x1b7")[1:]
    assert text in frames[-1]
    assert all(frame.endswith("\x1b8") for frame in frames)
    assert last == "\x1b[?7l\x1b[K\x1b[?7h\x1b8"
    assert not {"\r", "\n"} & set(drawn)


def test_a_slow_load_counts_its_tensors(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("nxgraph.loading._QUIET_SECONDS", 0)
    with contextlib.redirect_stderr(Terminal()) as stream:
        nx.from_config(CONFIG).close()
    assert re.search(f"Loading weights +0/{len(weights())} ", stream.getvalue())


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """A real IPython, in which `track(model)` adds one of its weights to `shell.weights`."""
    from IPython.core.interactiveshell import InteractiveShell

    monkeypatch.setitem(os.environ, "IPYTHONDIR", str(tmp_path))
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    monkeypatch.setattr(InteractiveShell, "init_virtualenv", lambda _: None)
    shell = InteractiveShell.instance()
    shell.weights = []
    shell.user_ns["track"] = lambda model: shell.weights.append(
        weakref.ref(next(iter(model.engine.scheduler.runner.weights.values())))
    )
    shell.run_cell("import nxgraph as nx", store_history=True)
    gc.freeze()  # so that collecting skips all that other tests imported
    yield shell
    gc.unfreeze()
    shell.cleanup()
    InteractiveShell.clear_instance()


@pytest.mark.parametrize(
    ("ending", "fails"),
    [
        ("model.generate([1], max_new_tokens=2)", False),
        ("model", False),
        ("model, 1", False),
        ("model.submit([1], max_new_tokens=0)", False),
        ("model.generate([50])", True),
        ("model.taps([1], 'no such tap')", True),
        ("def ask(model):\n    return 1 / 0\nask(model)", True),
    ],
)
def test_running_a_cell_again_frees_the_model_before(shell, ending, fails):
    for _ in range(3):
        assert shell.run_cell(LOAD + ending, store_history=True).success != fails
        shell.user_ns["model"].cache_usage()  # lets the engine finish what it has
    assert [weight() is not None for weight in shell.weights] == [False, False, True]


def test_history_still_reaches_a_model_that_has_a_name(shell):
    shell.run_cell(LOAD + "first = model\nfirst", store_history=True)
    shell.run_cell(LOAD, store_history=True)
    assert shell.run_cell("_.engine is Out[2].engine is first.engine", store_history=True).result is True
    assert shell.run_cell("_", store_history=True).result is True
