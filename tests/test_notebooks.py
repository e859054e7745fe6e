"""The notebooks. `pytest -m notebooks` executes them, each in a kernel of its own."""

import json
import re

import pytest
from stored_notebooks import METADATA, NOTEBOOKS, executed, refreshed

each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)

TRACES_OF_A_RUN = {
    "a path": r"(?<![\w<.])/(home|Users|root|tmp|var|opt|usr|work|mnt)/|[A-Z]:\\|site-packages|\.cache/",
    "a host": r"://|localhost|\b\d+\.\d+\.\d+\.\d+\b",
    "a date or a time": r"\b\d{4}-\d\d-\d\d|\b\d\d:\d\d:\d\d\b|\[\d\d:\d\d",
    "an address": r" at 0x",
}
# If prose has these words, the output just before or after it must have this.
POINTERS = {
    r"\b(picture|plot|map)s?\b": r"<img|image/png",
    r"\btables?\b": r"<table",
    r"\b(blue|orange|purple|red|green|colour(s|ed)?)\b": r"<img|image/png|background-color",
    r"\bprintout\b": r"text/plain|stdout",
}


def read(path):
    return json.loads(path.read_text(encoding="utf-8"))


def kinds(cell):
    """The stream's name or the data's types, for each output of a cell."""
    outputs = cell.get("outputs", [])
    return [output.get("name") or " ".join(output.get("data", ["error"])) for output in outputs]


@each_notebook
def test_is_stored_after_one_clean_run(path):
    notebook = read(path)
    cells = [cell for cell in notebook["cells"] if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert {kind for cell in cells for kind in kinds(cell)} <= {
        "stdout",
        "text/plain",
        "text/html",
        "image/png",
    }
    assert notebook["metadata"] == METADATA
    assert not any(cell["metadata"] for cell in notebook["cells"])
    assert path.stat().st_size < 200_000


@each_notebook
def test_outputs_say_nothing_of_the_machine(path):
    for cell in read(path)["cells"]:
        for output in cell.get("outputs", []):
            data = output.get("data", {})
            text = "".join(output.get("text") or data.get("text/html") or data.get("text/plain", ""))
            text = re.sub(r"base64,[\w+/=]+", "", text)
            assert [name for name, pattern in TRACES_OF_A_RUN.items() if re.search(pattern, text)] == []


@each_notebook
def test_prose_points_at_outputs_that_exist(path):
    cells = read(path)["cells"]
    for n, cell in enumerate(cells):
        if cell["cell_type"] == "markdown":
            beside = json.dumps([other.get("outputs") for other in cells[max(n - 1, 0) : n + 2]])
            for words, output in POINTERS.items():
                if found := re.search(words, "".join(cell["source"])):
                    assert re.search(output, beside), f"cell {n} speaks of {found[0]!r}"


@each_notebook
def test_links_lead_somewhere(path):
    links = re.findall(r"\]\(([\w./-]+)\)", path.read_text(encoding="utf-8"))
    assert links
    assert [link for link in links if not (path.parent / link).exists()] == []


@pytest.mark.notebooks
@each_notebook
def test_runs_and_shows_what_is_stored(path):
    # A warning, or a display that fails, does not stop its cell. It adds an output.
    assert list(map(kinds, refreshed(path).cells)) == list(map(kinds, read(path)["cells"]))


@pytest.mark.notebooks
def test_bars_break_no_text_and_leave_no_empty_output():
    from nbformat.v4 import new_code_cell, new_notebook

    define = """
import threading
from nxgraph.util import progress, progress_bars

def work(total=3):
    with progress.progress_bar("<b>Working</b>", total, "step") as bar:
        for _ in range(total):
            bar.refresh()
            bar.update()

def on_a_thread():
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()
"""
    cells = [
        define,
        "work()",
        "progress_bars._QUIET_SECONDS = 0  # From here on, all work counts as slow.",
        "print('one', end=' ', flush=True); on_a_thread(); print('line')",
        "work(); work(5)",
        "work(4)",
    ]
    notebook = executed(new_notebook(cells=[new_code_cell(cell) for cell in cells]))
    _, quick, _, [streamed], [twice], [again] = (cell.outputs for cell in notebook.cells)
    assert (quick, streamed.text) == ([], "one line\n")
    assert twice.data["text/html"].startswith('<progress value="5" max="5"></progress> &lt;b&gt;Working')
    assert again.data["text/plain"].startswith("<b>Working</b> 4/4 [")
