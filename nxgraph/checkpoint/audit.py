"""Compares a checkpoint with the weights that a model declares, and reports all differences at once."""

import difflib
import itertools
import re
from collections.abc import Iterable
from typing import Any

from nxgraph.checkpoint.leftovers import leftovers
from nxgraph.checkpoint.tensors import Checkpoint
from nxgraph.errors import Error
from nxgraph.graph.weights import Manifest

_LAYER = re.compile(r"(?<=\.)\d{1,9}(?=\.)")
_MAX_HINTS = 30  # Each hint compares a name with all the unused names.


def audit(manifest: Manifest, checkpoint: Checkpoint, config: Any = None) -> None:
    missing, wrong, used = [], [], set[str]()
    # Exact matches come first, so that a name without its prefix cannot take another name's tensor.
    for name in sorted(manifest.declared, key=lambda name: name not in checkpoint.headers):
        key, shape = checkpoint.key(name), list(manifest.declared[name].shape)
        if key is None or key in used:
            missing.append((name, f" {shape}"))
            continue
        used.add(key)
        header = checkpoint.headers[key]
        if header.dtype is None or (key.endswith(".weight") and "float" not in header.type_name):
            wrong.append((f"quantised {key}", f": it is {header.type_name}, which nxgraph does not read"))
        elif list(header.shape) != shape:
            wrong.append((f"misshapen {key}", f": it is {list(header.shape)}, the model needs {shape}"))
    extra = manifest.not_ignored((key for key in checkpoint.headers if key not in used), checkpoint.spellings)
    harmless = leftovers(extra, used, checkpoint.wrapper, config)
    unused = _by_layers((key, "") for key in extra if key not in harmless)
    candidates = [key for key, _ in unused]
    problems = [
        f"missing {name}{shape}{_hint(name, candidates) if n < _MAX_HINTS else ''}"
        for n, (name, shape) in enumerate(_by_layers(missing))
    ]
    problems += [key + remark for key, remark in _by_layers(wrong)] + [f"unused {key}" for key in candidates]
    if problems:
        raise Error("the checkpoint does not fit the model:\n  " + "\n  ".join(problems))


def _hint(name: str, unused: list[str]) -> str:
    return "".join(f" (is it {match}?)" for match in difflib.get_close_matches(name, unused[:2000], 1))


def _by_layers(problems: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Merge the (name, remark) pairs that differ only in their layer number, as in `layers.{0-3,7}.norm`."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for name, remark in problems:
        if layer := _LAYER.search(name):
            groups.setdefault((name[: layer.start()], name[layer.end() :], remark), []).append(int(layer[0]))
        else:
            groups[name, "", remark] = []
    return [(before + _ranges(layers) + after, remark) for (before, after, remark), layers in groups.items()]


def _ranges(numbers: list[int]) -> str:
    runs = [
        [number for _, number in run]
        for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda pair: pair[1] - pair[0])
    ]
    text = ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"{{{text}}}" if len(numbers) > 1 else text
