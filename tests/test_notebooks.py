"""The notebooks. `pytest -m notebooks` executes them, each in a kernel of its own."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def executed(notebook, folder):
    from nbclient import NotebookClient

    return NotebookClient(
        notebook, timeout=600, coalesce_streams=True, resources={"metadata": {"path": folder}}
    ).execute()


@each_notebook
def test_is_stored_without_outputs(path):
    for cell in json.loads(path.read_text(encoding="utf-8"))["cells"]:
        assert not cell.get("outputs")
        assert not cell.get("execution_count")


@each_notebook
def test_links_lead_somewhere(path):
    links = re.findall(r"\]\(([\w./-]+)\)", path.read_text(encoding="utf-8"))
    assert links
    assert [link for link in links if not (path.parent / link).exists()] == []


@pytest.mark.notebooks
@each_notebook
def test_runs_without_a_warning(path, tmp_path):
    import nbformat

    notebook = executed(nbformat.read(path, as_version=4), tmp_path)
    nbformat.write(notebook, tmp_path / path.name)  # to look at
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    # A display that fails does not stop its cell.
    assert [o for o in outputs if o.output_type == "error" or o.get("name") == "stderr"] == []


@pytest.mark.notebooks
def test_bars_break_no_text_and_leave_no_empty_output(tmp_path):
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
    notebook = executed(new_notebook(cells=[new_code_cell(cell) for cell in cells]), tmp_path)
    _, quick, _, [streamed], [twice], [again] = (cell.outputs for cell in notebook.cells)
    assert (quick, streamed.text) == ([], "one line\n")
    assert twice.data["text/html"].startswith('<progress value="5" max="5"></progress> &lt;b&gt;Working')
    assert again.data["text/plain"].startswith("<b>Working</b> 4/4 [")
