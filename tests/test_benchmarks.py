import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from nxgraph.cli.workloads import WORKLOADS


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent)


def figures(ours):
    speeds = {"nxgraph": ours, "llama.cpp F16": 100, "CTranslate2": 125}
    return {"speeds": speeds, "host": 0.02, "limit": 200, "bytes_per_second": 5e10, "flops": 2e11}


def test_partial_runs_merge_and_the_page_follows(tmp_path):
    from benchmarks import common, report, results

    for model, ours in ("SmolLM2-135M", 1), ("gpt2", 120), ("SmolLM2-135M", 150):
        results.store(tmp_path, "speed", model, "decode", figures(ours))
    page = tmp_path / "performance.md"
    page.write_text((common.ROOT / "docs" / "performance.md").read_text())
    report.refresh(page, tmp_path)
    text = " ".join(page.read_text().split())
    assert "| SmolLM2-135M | decode, one row | 150 (75%) | 100 (50%) |" in text
    assert "| SmolLM2-135M | decode, one row | llama.cpp F16 | 1.50x | 1.4x | met |" in text
    assert "| gpt2 | decode, one row | CTranslate2 | 0.96x | 1x | **short** |" in text
    assert "gpt2" in ElementTree.parse(page.with_suffix(".svg")).getroot().itertext()


def test_results_of_another_format_are_refused(tmp_path):
    from benchmarks import results

    (tmp_path / "speed.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(SystemExit, match="format 2"):
        results.store(tmp_path, "speed", "gpt2", "decode", figures(1))


def test_decode_is_limited_by_reading_and_prefill_by_arithmetic():
    from benchmarks.limits import Cost, Machine, limit

    machine, cost = Machine(bytes_per_second=2e9, flops=8e9), Cost(10**6, 0, 2, 0, 0)
    assert limit(machine, cost, WORKLOADS["decode"]) == pytest.approx(1000)
    assert limit(machine, cost, WORKLOADS["prefill"]) == pytest.approx(4000)
