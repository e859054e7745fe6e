"""Progress bars."""

import contextlib
import io
import re

import pytest
from folders import CONFIG, weights

import nxgraph as nx
from nxgraph.util.progress import progress_bar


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
    monkeypatch.setattr("nxgraph.api.building._PROGRESS_DELAY", 0)
    with contextlib.redirect_stderr(Terminal()) as stream:
        nx.from_config(CONFIG).close()
    assert re.search(f"Loading weights +0/{len(weights())} ", stream.getvalue())
