"""One JSON file for each benchmark: {"format": 1, "models": {model: {row: figures}}}."""

import json
import platform
from datetime import date
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeAlias

from benchmarks.common import THREADS

FORMAT = 1
Figures: TypeAlias = dict[str, Any]
Results: TypeAlias = dict[str, dict[str, Figures]]


def load(folder: Path, name: str) -> Results:
    path = folder / f"{name}.json"
    if not path.exists():
        return {}
    stored = json.loads(path.read_text())
    if stored.get("format") != FORMAT:
        raise SystemExit(
            f"{path} has format {stored.get('format')}, not {FORMAT}: measure into another folder"
        )
    results: Results = stored["models"]
    return results


def _machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    names = [line.partition(":")[2].strip() for line in lines if line.startswith("model name")]
    return f"{names[0] if names else platform.machine()}, {THREADS} threads"


def store(folder: Path, name: str, model: str, row: str, figures: Figures, *peers: str) -> None:
    """Replace one row of one model, and keep the rest. `peers` are the packages that took part."""
    results = load(folder, name)
    results.setdefault(model, {})[row] = figures | {
        "date": date.today().isoformat(),
        "machine": _machine(),
        "versions": {package: version(package) for package in ("nxgraph", "jaxlib", *peers)},
    }
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{name}.partial"
    partial.write_text(json.dumps({"format": FORMAT, "models": results}, indent=1) + "\n")
    partial.replace(folder / f"{name}.json")
