"""Under every dtype and quantize, `nx.check` places each deliberate mistake and passes each family.

The default run takes one set of options for each mistake. `-m slow` runs the other combinations.
"""

import harness
import mistakes
import pytest
from families import CONFIGS, VARIANTS

import nxgraph as nx
from nxgraph import registry

OPTIONS = [(dtype, quantize) for dtype in ("float32", "bfloat16", "float16") for quantize in (None, "int8")]
REAL_SIZES = {
    "longrope": ("llama", mistakes.LONGROPE),
    "dynamic": ("llama", mistakes.DYNAMIC),
    "llama3": ("llama", mistakes.LLAMA3),
    "yarn": ("qwen2", mistakes.YARN),
    "window of 4096": ("gemma2", mistakes.LONG | dict(sliding_window=4096)),
    "window of 131072": ("mixtral", mistakes.LONG | dict(sliding_window=2**17)),
    "nested window": (
        "gemma3",
        dict(text_config=CONFIGS["gemma3"]["text_config"] | mistakes.LONG | dict(sliding_window=1024)),
    ),
}
SOUND = {family: (family, {}) for family in CONFIGS} | REAL_SIZES


@pytest.fixture(autouse=True)
def own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_users", {})


def matrix(names, quick):
    """Each name with each set of options. The quick names take the options in turn, and the rest is slow."""
    in_turn = {name: OPTIONS[n % len(OPTIONS)] for n, name in enumerate(quick)}
    return [
        pytest.param(name, *options, marks=[] if in_turn.get(name) == options else [pytest.mark.slow])
        for name in names
        for options in OPTIONS
    ]


def check(mistake, **options):
    nx.architecture(mistake.family)(mistake.function)
    config = harness.config(mistake.family, **mistake.changes or {})
    return nx.check(config, tp=1 if mistake.section == "layers" else 2, **options)


def failing_sections(report):
    names = ("layers", "cached", "sharded", "loaded")
    return [name for name in names if not all(c.ok for c in getattr(report, name))]


@pytest.mark.parametrize("name, dtype, quantize", matrix(mistakes.MISTAKES, mistakes.MISTAKES))
def test_a_mistake_is_found_and_placed(name, dtype, quantize):
    mistake = mistakes.MISTAKES[name]
    report = check(mistake, dtype=dtype, quantize=quantize)
    assert not report.ok and report.first_departure == mistake.place, str(report)
    assert failing_sections(report) == [mistake.section], str(report)


@pytest.mark.parametrize("name", mistakes.NARROW_MISTAKES)
def test_a_mistake_in_a_narrow_type_is_reported_apart(name):
    dtype, mistake = mistakes.NARROW_MISTAKES[name]
    report = check(mistake, dtype=dtype)
    assert not report.ok and failing_sections(report) == ["loaded"], str(report)
    assert f"{dtype} against float32: {report.first_module} departs first" in str(report)
    assert report.first_departure == mistake.place


@pytest.mark.parametrize("name, dtype, quantize", matrix(SOUND, ["longrope", "nested window", "mixtral"]))
def test_a_built_in_family_passes(name, dtype, quantize, tmp_path):
    family, changes = SOUND[name]
    harness.save(tmp_path, family, **changes)
    report = nx.check(tmp_path, dtype=dtype, quantize=quantize, tp=1 if quantize else 2)
    assert report.ok and bool(report.loaded) == ((dtype, quantize) != ("float32", None)), str(report)


@pytest.mark.slow
@pytest.mark.parametrize("family, name", [(family, name) for family in VARIANTS for name in VARIANTS[family]])
def test_a_variant_of_a_family_passes(family, name):
    report = nx.check(harness.config(family, **VARIANTS[family][name]), tp=1)
    assert report.ok, str(report)
