"""The examples of this manual and of released ones run, and the manual's links lead somewhere."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RELEASED = sorted(ROOT.glob("tests/released/*/manual/*.md"))


def examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE)


@pytest.mark.docs
@pytest.mark.parametrize(
    "page", [page for page in PAGES + RELEASED if examples(page)], ids=lambda p: str(p.relative_to(ROOT))
)
def test_examples_run(page, tmp_path):
    """In a process of their own, as they register architectures."""
    text = page.read_text(encoding="utf-8")
    # A C++ block starts with a comment that names its file. A `sh` block after it builds it.
    for source, name in re.findall(r"^```cpp\n(// (\S+)\n.*?)^```", text, re.DOTALL | re.MULTILINE):
        (tmp_path / name).write_text(source, encoding="utf-8")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    for command in re.findall(r"^```sh\n(c\+\+ .*?)^```", text, re.DOTALL | re.MULTILINE):
        subprocess.run(command, shell=True, cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    (tmp_path / "page.py").write_text("\n".join(examples(page)), encoding="utf-8")
    run = subprocess.run([sys.executable, "page.py"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`.*?`", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)
    targets = re.findall(r"\]\((?!https?:)([^)#]+)", prose)
    assert [target for target in targets if not (page.parent / target).exists()] == []
