"""Runs notebooks, and keeps of their outputs what is worth storing. As a script, it stores them."""

import sys
import tempfile
from pathlib import Path

NOTEBOOKS = sorted((Path(__file__).parents[2] / "notebooks").glob("*.ipynb"))
METADATA = {
    "kernelspec": {"display_name": "Python 3", "language": "python", "name": "python3"},
    "language_info": {"name": "python"},
}


def executed(notebook):
    """Run a notebook in a kernel and a folder of its own."""
    from nbclient import NotebookClient

    with tempfile.TemporaryDirectory() as folder:
        options = {"timeout": 600, "record_timing": False, "coalesce_streams": True}
        return NotebookClient(notebook, resources={"metadata": {"path": folder}}, **options).execute()


def refreshed(path):
    """A notebook with new outputs. Progress bars are left out, and so is the plain text of a rich display."""
    import matplotlib.font_manager  # noqa: F401  Its first import builds a cache, and may say so.
    import nbformat

    notebook = executed(nbformat.read(path, as_version=4))
    notebook.metadata = METADATA
    for cell in notebook.cells:
        cell.metadata = {}
        if cell.cell_type == "code":
            cell.outputs = [output for output in cell.outputs if not _is_bar(output)]
            for output in cell.outputs:
                if len(output.get("data", ())) > 1:
                    del output.data["text/plain"]
    return notebook


def _is_bar(output):
    return output.get("data", {}).get("text/html", "").startswith("<progress")


if __name__ == "__main__":
    import nbformat

    for path in sys.argv[1:] or NOTEBOOKS:
        nbformat.write(refreshed(path), path)
        print(f"stored {path}")
