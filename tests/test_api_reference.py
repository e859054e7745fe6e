"""docs/api.md is up to date, and has every public name with a docstring."""

import re
import runpy
from pathlib import Path

import pytest

import nxgraph as nx

SCRIPT = runpy.run_path(str(Path(__file__).parent.parent / "scripts" / "api_reference.py"))


@pytest.fixture(scope="module")
def reference():
    return SCRIPT["Reference"]()


def test_the_page_is_up_to_date(reference):
    page = SCRIPT["PAGE"].read_text(encoding="utf-8")
    assert page.splitlines() == reference.text.splitlines(), "run .venv/bin/python scripts/api_reference.py"


def test_every_public_name_has_a_docstring(reference):
    assert reference.undocumented == []


def test_every_public_name_is_on_the_page(reference):
    assert reference.unlisted == [], "add these to scripts/api_outline.md"
    words = set(re.findall(r"n[xn]\.(\w+)", reference.text))
    assert {*nx.__all__, *nx.nn.__all__} <= words


def test_a_missing_docstring_and_a_new_name_are_found(monkeypatch):
    monkeypatch.setattr(nx.Model.close, "__doc__", None)
    monkeypatch.setattr(nx, "novelty", lambda: None, raising=False)
    monkeypatch.setattr(nx, "__all__", [*nx.__all__, "novelty"])
    reference = SCRIPT["Reference"]()
    assert "Model.close" in reference.undocumented
    assert "nx.novelty" in reference.unlisted


def test_links_within_the_page_lead_to_headings(reference):
    headings = re.findall(r"^#+ (.*)", reference.text, re.MULTILINE)
    anchors = {heading.lower().replace(".", "").replace(" ", "-") for heading in headings}
    assert set(re.findall(r"\]\(#(.*?)\)", reference.text)) <= anchors
