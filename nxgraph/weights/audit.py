"""One report of everything in which a checkpoint and a model's declarations differ."""

import difflib
import re

from nxgraph.errors import Error
from nxgraph.graph.weights import Manifest
from nxgraph.weights.checkpoint import Checkpoint

# Masks and rotary tables that old checkpoints hold, and that we compute.
_BUFFERS = re.compile(r"\.(attn|attention)\.(masked_)?bias$|\.(inv_freq|cos_cached|sin_cached)$")
_MOST_HINTS = 20


def audit(manifest: Manifest, checkpoint: Checkpoint) -> None:
    keys = {name: checkpoint.key(name) for name in manifest.declared}
    ignored = tuple(f"{checkpoint.key(name) or name}." for name in manifest.ignored)
    used = set(keys.values())
    unused = [
        k
        for k in checkpoint.specs
        if k not in used and not _BUFFERS.search(k) and not f"{k}.".startswith(ignored)
    ]
    faults = []
    for name, key in keys.items():
        shape = list(manifest.declared[name].shape)
        if key is None:
            close = difflib.get_close_matches(name, unused, 1) if len(faults) < _MOST_HINTS else []
            faults.append(f"missing {name} {shape}" + "".join(f" (is it {match}?)" for match in close))
        elif list(checkpoint.specs[key].shape) != shape:
            faults.append(
                f"misshapen {key}: it is {list(checkpoint.specs[key].shape)}, the model needs {shape}"
            )
    faults += [f"unused {key}" for key in unused]
    if faults:
        raise Error("the checkpoint does not fit the model:\n  " + "\n  ".join(faults))
