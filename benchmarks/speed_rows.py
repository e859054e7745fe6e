"""What the speed benchmark runs: its contestants, its rows, and how much of each for every model."""

from typing import Any, NamedTuple

from benchmarks.common import GPT2, PYTHIA, SMOL, SMOL_360M
from benchmarks.contestants import Entry
from nxgraph.cli.workloads import WORKLOADS, Workload

_FLASH: tuple[dict[str, Any], ...] = ({"flash_attention": True}, {"flash_attention": False})
_ATTENTION: tuple[dict[str, Any], ...] = ({"ATTENTION_BACKEND": "SDPA", "KV_CACHE_PRECISION": "f16"}, {})
_DRAFTS = tuple({"flash_attention": True, "length": n, "cutoff": p} for n, p in [(3, 0.6), (2, 0), (7, 0.5)])

# A label's first word is its engine, and "no draft" marks the twin of an nxgraph that drafts by default.
LLAMA_DRAFT = "llama.cpp F16 with a Q4_0 draft"
ENTRIES = {
    "nxgraph": Entry("ours", {}),
    "nxgraph no draft": Entry("ours", {"draft": None}),
    "nxgraph bfloat16 no draft": Entry("ours", {"dtype": "bfloat16", "draft": None}),
    "nxgraph int8": Entry("ours", {"quantize": "int8"}),
    "nxgraph int8 no draft": Entry("ours", {"quantize": "int8", "draft": None}),
    "nxgraph int4": Entry("ours", {"quantize": "int4"}),
    "nxgraph int4 no draft": Entry("ours", {"quantize": "int4", "draft": None}),
    **{
        f"llama.cpp {kind}": Entry("llama", {"kind": kind}, _FLASH)
        for kind in ("F16", "BF16", "Q8_0", "Q4_0")
    },
    LLAMA_DRAFT: Entry("llama", {"kind": "F16", "draft": "Q4_0"}, _DRAFTS),
    "OpenVINO 16-bit": Entry("openvino", {"kind": "fp16"}, _ATTENTION),
    "OpenVINO int8": Entry("openvino", {"kind": "int8"}, _ATTENTION),
    "OpenVINO int4": Entry("openvino", {"kind": "int4"}, _ATTENTION),
    "CTranslate2": Entry("ctranslate", {}),
    "transformers": Entry("pytorch", {}),
}


def is_ours(label: str) -> bool:
    return ENTRIES[label].module == "ours"


def drafts(label: str) -> bool:
    return ENTRIES[label].options.get("draft", is_ours(label)) not in (None, False)


class Row(NamedTuple):
    """With no workload, a row times answers to questions. Contestants that draft come first in `labels`."""

    title: str
    labels: tuple[str, ...]
    workload: Workload | None = None
    temperature: float = 0

    def settings(self, label: str) -> tuple[dict[str, Any], ...]:
        """A contestant's settings, the likeliest best first."""
        entry = ENTRIES[label]
        if entry.module == "openvino":  # Its SDPA backend wins only on one short row.
            return entry.settings[:: 1 if self.workload in (None, WORKLOADS["decode"]) else -1]
        # Flash attention loses only at a long context.
        return entry.settings[:: -1 if self.workload == WORKLOADS["long"] else 1]


_ANSWERS = "nxgraph", LLAMA_DRAFT, "nxgraph no draft", "llama.cpp F16"
_EXACT = *_ANSWERS[2:], "llama.cpp BF16", "OpenVINO 16-bit", "CTranslate2", "transformers"
_PREFILL = WORKLOADS["prefill"]
# Rows that share contestants are neighbours, so that few are in memory at once.
ROWS = {
    "greedy": Row("one row, greedy", _ANSWERS),
    "sampled": Row("one row, temperature 0.8", _ANSWERS, temperature=0.8),
    "decode": Row("one row, no draft", _EXACT, WORKLOADS["decode"]),
    "long": Row("the same at 2,000 tokens", _EXACT, WORKLOADS["long"]),
    "batch": Row("8 rows", _EXACT, WORKLOADS["batch"]),
    "prefill": Row(
        "prefill, float32", ("nxgraph no draft", "llama.cpp F16", "CTranslate2", "transformers"), _PREFILL
    ),
    "prefill-bfloat16": Row(
        "prefill, bfloat16", ("nxgraph bfloat16 no draft", "llama.cpp BF16", "OpenVINO 16-bit"), _PREFILL
    ),
    "prefill-int8": Row(
        "prefill, int8", ("nxgraph int8 no draft", "llama.cpp Q8_0", "OpenVINO int8"), _PREFILL
    ),
    "int8": Row(
        "one row, int8", ("nxgraph int8", "nxgraph int8 no draft", "llama.cpp Q8_0", "OpenVINO int8")
    ),
    "int4": Row(
        "one row, int4", ("nxgraph int4", "nxgraph int4 no draft", "llama.cpp Q4_0", "OpenVINO int4")
    ),
}


class Plan(NamedTuple):
    """How much runs by default. `only` names the rows of each peer that is too slow for all of them."""

    rounds: int  # samples for each median
    seconds: float  # A contestant sits out once it has spent this on a workload.
    answer: int  # tokens
    steps: int  # of a workload that decodes
    settings: int  # how many of a peer's settings are tried
    only: dict[str, tuple[str, ...]]


_SHORT = "decode", "batch", "prefill-bfloat16"
_FEWER = {
    "llama.cpp BF16": _SHORT,
    "OpenVINO 16-bit": _SHORT,
    "CTranslate2": ("prefill",),
    "transformers": (),
}
_FEWEST = _FEWER | {
    "llama.cpp F16": ("greedy", "sampled", "decode", "long", "batch"),
    "llama.cpp BF16": ("prefill-bfloat16",),
    "llama.cpp Q8_0": ("int8",),
}
PLANS = {
    SMOL: Plan(6, 2.5, 48, 24, 3, {"llama.cpp BF16": _SHORT}),
    SMOL_360M: Plan(3, 1.5, 32, 12, 1, _FEWER),
    GPT2: Plan(3, 1.2, 32, 16, 1, _FEWER),
    PYTHIA: Plan(3, 2, 16, 6, 1, _FEWEST),
}
