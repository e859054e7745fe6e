"""One report of everything in which a checkpoint and a model's declarations differ."""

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
_MOST_HINTS = 30  # each one compares a name with all the unused ones


def audit(manifest: Manifest, checkpoint: Checkpoint, config: Any = None) -> None:
    missing, wrong, used = [], [], set[str]()
    # A key that is a declared name in full belongs to that name, not to another that shortens to it.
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
    ignored = tuple(f"{key}." for name in manifest.ignored for key in checkpoint.spellings(name))
    spare = [key for key in checkpoint.headers if key not in used and not f"{key}.".startswith(ignored)]
    harmless = leftovers(spare, used, checkpoint.wrapper, config)
    unused = _by_layers((key, "") for key in spare if key not in harmless)
    candidates = [key for key, _ in unused]
    faults = [
        f"missing {name}{shape}{_hint(name, candidates) if n < _MOST_HINTS else ''}"
        for n, (name, shape) in enumerate(_by_layers(missing))
    ]
    faults += [key + fault for key, fault in _by_layers(wrong)] + [f"unused {key}" for key in candidates]
    if faults:
        raise Error("the checkpoint does not fit the model:\n  " + "\n  ".join(faults))


def _hint(name: str, unused: list[str]) -> str:
    return "".join(f" (is it {match}?)" for match in difflib.get_close_matches(name, unused[:2000], 1))


def _by_layers(faults: Iterable[tuple[str, str]]) -> list[tuple[str, str]]:
    """Join the (name, remark) pairs that differ only in their layer, as `layers.{0-3,7}.norm`."""
    groups: dict[tuple[str, str, str], list[int]] = {}
    for name, remark in faults:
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
    text = ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
    return f"{{{text}}}" if numbers[1:] else text
