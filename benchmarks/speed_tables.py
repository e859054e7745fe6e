"""The speed benchmark's results as tables."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks import results
from benchmarks.common import SMOL
from benchmarks.speed_rows import LLAMA_DRAFT, ROWS, drafts, is_ours
from benchmarks.tables import speed, table

PEERS = "llama.cpp", "OpenVINO", "CTranslate2", "transformers"
_OURS = ["nxgraph", "`draft=None`"]


def _rows(folder: Path) -> Iterator[tuple[str, str, dict[str, float]]]:
    """Each measured row's model, title and speeds."""
    for model, stored in results.load(folder, "speed").items():
        for name, row in ROWS.items():
            if name in stored:
                speeds = stored[name]["speeds"]
                yield model, row.title, {label: speeds[label] for label in row.labels if label in speeds}


def _ours(speeds: dict[str, float]) -> list[float | None]:
    """nxgraph's speeds with its default draft and with none."""
    by_draft = {drafts(label): value for label, value in speeds.items() if is_ours(label)}
    return [by_draft.get(True), by_draft.get(False)]


def _fastest_peer(speeds: dict[str, float]) -> str | None:
    """The fastest peer that has no draft."""
    peers = [label for label in speeds if not is_ours(label) and not drafts(label)]
    return max(peers, key=speeds.__getitem__, default=None)


def _cell(value: float | None) -> str:
    return speed(value) if value else ""


def _ratio(ours: float | None, peer: float | None) -> str:
    return f"{ours / peer:.2f}x" if ours and peer else ""


def _engine_cell(speeds: dict[str, float], engine: str) -> str:
    return ", ".join(
        speed(value) + label.removeprefix(engine)
        for label, value in speeds.items()
        if label.startswith(engine) and not drafts(label)
    )


def render(folder: Path) -> str:
    rows = [
        [model, title, *map(_cell, [*_ours(speeds), speeds.get(LLAMA_DRAFT)])]
        + [_engine_cell(speeds, engine) for engine in PEERS]
        for model, title, speeds in _rows(folder)
    ]
    return table(["model", "tokens per second", *_OURS, "llama.cpp with its draft", *PEERS], rows)


def render_ratios(folder: Path) -> str:
    rows = []
    for model, title, speeds in _rows(folder):
        if peer := _fastest_peer(speeds):
            ratios = [_ratio(ours, speeds[peer]) for ours in _ours(speeds)]
            rows.append([model, title, peer, *ratios, _ratio(_ours(speeds)[0], speeds.get(LLAMA_DRAFT))])
    return table(["model", "row", "fastest peer", *_OURS, "nxgraph against llama.cpp with its draft"], rows)


def render_summary(folder: Path) -> str:
    """The README's table."""
    rows = [
        [title, *map(_cell, _ours(speeds)), f"{speed(speeds[peer])} ({peer})", _cell(speeds.get(LLAMA_DRAFT))]
        for model, title, speeds in _rows(folder)
        if model == SMOL and (peer := _fastest_peer(speeds))
    ]
    return table([SMOL, *_OURS, "fastest peer", "llama.cpp with its draft"], rows)


def render_machine(folder: Path) -> str:
    stored = [figures for rows in results.load(folder, "speed").values() for figures in rows.values()]
    rows = []
    for machine in sorted({figures["machine"] for figures in stored}):
        runs = [figures for figures in stored if figures["machine"] == machine]
        versions = sorted({" ".join(pair) for figures in runs for pair in figures["versions"].items()})
        rows.append([machine, ", ".join(versions), max(figures["date"] for figures in runs)])
    return table(["machine", "versions", "date"], rows)
