import json
from pathlib import Path

import pytest

PEERS = {"llama.cpp F16": 100, "OpenVINO 16-bit": 80, "llama.cpp F16 with a Q4_0 draft": 125}


@pytest.fixture(autouse=True)
def importable(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent.parent)


def figures(ours):
    return {"speeds": {"nxgraph": ours, "nxgraph no draft": 120, **PEERS}}


def test_partial_runs_merge_and_the_pages_follow(tmp_path):
    from benchmarks import report, results

    for model, ours in ("SmolLM2-135M", 1), ("gpt2", 90), ("SmolLM2-135M", 150):
        results.store(tmp_path, "speed", model, "greedy", figures(ours))
    results.store(tmp_path, "speed", "gpt2", "decode", figures(1))
    page = tmp_path / "pages.md"
    page.write_text("".join(each.read_text() for each in report.PAGES))
    report.refresh(page, tmp_path)
    text = " ".join(page.read_text().split())
    assert "| SmolLM2-135M | one row, greedy | 150 | 120 | 125 | 100 F16 |" in text
    assert "| gpt2 | one row, no draft | | 120 | | 100 F16 | 80.0 16-bit |" in text
    assert "| gpt2 | one row, greedy | llama.cpp F16 | 0.90x | 1.20x | 0.72x |" in text
    assert "| one row, greedy | 150 | 120 | 100 (llama.cpp F16) | 125 |" in text


def test_an_architecture_is_set_beside_its_llama_and_the_faster_peer(tmp_path):
    from benchmarks import architectures, results

    speeds = {"nxgraph": 45, "nxgraph on the Llama": 50, "llama.cpp F16": 30, "llama.cpp BF16": 36}
    results.store(tmp_path, "architectures", "LFM2-350M", "decode", {"speeds": speeds})
    text = " ".join(architectures.render(tmp_path).split())
    assert "| LFM2-350M | decode, one row | 45.0 | 50.0 | 0.90x | 36.0 BF16 | 1.25x |" in text


@pytest.mark.matrix
def test_an_evaluation_checks_its_scores_and_is_set_beside_the_tuned_peer(tmp_path, monkeypatch):
    import chats
    import tiny

    from benchmarks import evaluation, results, text

    (tokenizer := chats.new_tokenizer()).save_pretrained(tmp_path)
    tiny.save(tmp_path, **tiny.LLAMA | {"vocab_size": len(tokenizer)})
    monkeypatch.setattr(text, "paragraphs", lambda: list(map(str, range(100))))
    figures = evaluation.measure(str(tmp_path), evaluation.Case("", questions=2, shots=1), rounds=1)
    assert figures["float32"]["difference"] < 1e-3 < figures["bfloat16"]["difference"]
    results.store(tmp_path, "evaluation", "tiny", "few-shot", figures)
    assert "| tiny | five examples | float32 |" in " ".join(evaluation.render(tmp_path).split())


def test_each_architectures_llama_does_as_much_work():
    from benchmarks import architectures, random_models

    found = {}
    for name, model in architectures.MODELS.items():
        found[name] = random_models.work(model, 512)
        assert random_models.work(random_models.matching_llama(model), 512) == pytest.approx(
            found[name], rel=0.02
        )
    assert found["LFM2-350M"].active_bytes == pytest.approx(2 * 354e6, rel=0.01)
    assert found["Qwen3-MoE-A100M"].active_bytes == pytest.approx(2 * 105e6, rel=0.01)


def test_the_pages_show_the_stored_results(tmp_path):
    from benchmarks import common, report

    for page in report.PAGES:
        (copy := tmp_path / page.name).write_text(page.read_text())
        report.refresh(copy, common.RESULTS)
        assert copy.read_text() == page.read_text(), "run python -m benchmarks.report"


def test_results_of_another_format_are_refused(tmp_path):
    from benchmarks import results

    (tmp_path / "speed.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(SystemExit, match="format 2"):
        results.store(tmp_path, "speed", "gpt2", "decode", figures(1))


def test_a_loop_is_told_from_a_repeated_phrase():
    from benchmarks.text import loops

    assert loops([*range(20), *range(10, 20)])
    assert not loops([*range(40), *range(5)])


def test_a_contestant_that_crashes_is_an_error():
    from benchmarks.contestants import Entry, Job, Remote

    remote = Remote(Entry("missing", {}), "gpt2")
    with pytest.raises(RuntimeError, match="ended with status 1"):
        remote.run(Job([[1]], 1))
