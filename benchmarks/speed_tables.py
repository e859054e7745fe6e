"""What benchmarks.speed measured, and how it stands against the goals."""

from pathlib import Path

from benchmarks import results
from benchmarks.common import SMOL
from benchmarks.contestants import CTRANSLATE2, F16, INT8, NXGRAPH, Q8, TP2, TRANSFORMERS
from benchmarks.tables import ratio_cells, speed, table, verdict
from nxgraph.cli.workloads import WORKLOADS

TITLES = {name: workload.title for name, workload in WORKLOADS.items()} | {"int8": "decode, int8"}
COLUMNS = {
    "nxgraph": (NXGRAPH, INT8),
    "llama.cpp": (F16, Q8),
    "CTranslate2": (CTRANSLATE2,),
    "transformers": (TRANSFORMERS,),
}
# For SmolLM2-135M. With no label, and for other models, the rival is the fastest peer.
_GOALS = {
    "decode": (1.4, F16),
    "long": (1.7, F16),
    "batch": (1.7, F16),
    "prefill": (1.1, None),
    "int8": (1.4, Q8),
}
_TP_GOAL, _MOST_HOST = 0.8, 0.03


def by_column(figures: results.Figures) -> dict[str, float]:
    speeds = figures["speeds"]
    return {
        column: speeds[label] for column, labels in COLUMNS.items() for label in labels if label in speeds
    }


def render(folder: Path) -> str:
    rows = []
    for model, stored in results.load(folder, "speed").items():
        for name in (name for name in TITLES if name in stored):
            speeds, limit = by_column(stored[name]), stored[name]["limit"]
            cells = [f"{speed(speeds[c])} ({speeds[c] / limit:.0%})" if c in speeds else "" for c in COLUMNS]
            rows.append([model, TITLES[name], *cells, speed(limit)])
    return table(["model", "tokens a second", *COLUMNS, "limit"], rows)


def _against_peers(model: str, name: str, figures: results.Figures) -> list[list[str]]:
    peers = {label: x for label, x in figures["speeds"].items() if label not in COLUMNS["nxgraph"]}
    goal, rival = _GOALS[name] if model == SMOL else (1, None)
    rival = rival or max(peers, key=peers.__getitem__, default=None)
    if rival is None or rival not in peers:
        return []
    return [[model, TITLES[name], rival, *ratio_cells(by_column(figures)["nxgraph"] / peers[rival], goal)]]


def render_goals(folder: Path) -> str:
    rows = []
    for model, stored in results.load(folder, "speed").items():
        rows += [
            row for name in TITLES if name in stored for row in _against_peers(model, name, stored[name])
        ]
        if "tp" in stored:
            ratio = stored["tp"]["speeds"][TP2] / stored["tp"]["speeds"][NXGRAPH]
            rows.append([model, "decode, tp 2", "tp 1", *ratio_cells(ratio, _TP_GOAL)])
        if "decode" in stored:
            host = stored["decode"]["host"]
            cells = [f"{host:.1%}", f"≤ {_MOST_HOST:.0%}", verdict(host <= _MOST_HOST)]
            rows.append([model, "host time", "a decode step", *cells])
    return table(["model", "what", "against", "measured", "goal", ""], rows)


def render_machine(folder: Path) -> str:
    """One line for each machine and set of versions, as partial runs may differ."""
    stored = [figures for rows in results.load(folder, "speed").values() for figures in rows.values()]
    rows = []
    for machine in sorted({figures["machine"] for figures in stored}):
        own = [figures for figures in stored if figures["machine"] == machine]
        versions = sorted({f"{name} {version}" for each in own for name, version in each["versions"].items()})
        rates = ([each[name] / 1e9 for each in own] for name in ("bytes_per_second", "flops"))
        read, fma = (f"{min(each):.0f} to {max(each):.0f}" for each in rates)
        dates = sorted({each["date"] for each in own})
        rows.append([machine, f"{read} GB/s", f"{fma} GFLOP/s", ", ".join(versions), ", ".join(dates)])
    return table(["machine", "read", "FMA", "versions", "date"], rows)
