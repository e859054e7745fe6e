"""The notebooks. `pytest -m notebooks` executes them, each in a kernel of its own."""

import json
import re
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parent.parent / "notebooks").glob("*.ipynb"))
each_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def executed(notebook, folder):
    from nbclient import NotebookClient

    return NotebookClient(notebook, timeout=600, resources={"metadata": {"path": folder}}).execute()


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
    assert not any("<progress" in o.get("data", {}).get("text/html", "") for o in outputs)


@pytest.mark.notebooks
def test_a_bar_from_another_thread_shows_in_its_own_cell_and_vanishes(tmp_path):
    from nbclient import NotebookClient
    from nbformat.v4 import new_code_cell, new_notebook

    define = (
        "import threading\n"
        "from nxgraph.util.progress import progress_bar\n"
        "def work():\n"
        "    with progress_bar('<b>Compiling</b>', 3, 'program') as bar:\n"
        "        bar.update()\n"
        "        bar.refresh()"
    )
    run = "thread = threading.Thread(target=work); thread.start(); thread.join()"
    shown = []

    class Watching(NotebookClient):
        def process_message(self, message, cell, index):
            if message["msg_type"] in ("display_data", "update_display_data"):
                shown.append((index, message["content"]["data"].get("text/html")))
            return super().process_message(message, cell, index)

    notebook = Watching(
        new_notebook(cells=[new_code_cell(define), new_code_cell(run)]), timeout=600
    ).execute()
    assert {index for index, _ in shown} == {1}
    assert shown[-2][1].startswith('<progress value="1" max="3"></progress> &lt;b&gt;Compiling')
    assert [output.data for output in notebook.cells[1].outputs] == [{}]
