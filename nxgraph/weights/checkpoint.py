"""A checkpoint's tensors, by name."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors import safe_open

from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.graph.node import Spec
from nxgraph.graph.sources import Stored

_DTYPES = {"F64": np.float64, "F32": np.float32, "F16": np.float16, "BF16": ml_dtypes.bfloat16}


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        index = folder / "model.safetensors.index.json"
        names = (
            set(json.loads(index.read_bytes())["weight_map"].values())
            if index.exists()
            else {"model.safetensors"}
        )
        self.specs: dict[str, Spec] = {}
        self._files: dict[str, Path] = {}
        for file in (folder / name for name in sorted(names)):
            if not file.exists():
                raise Error(f"{file} is missing")
            with safe_open(file, "numpy") as tensors:
                for key in tensors.keys():  # noqa: SIM118 (not a dict)
                    header = tensors.get_slice(key)
                    self.specs[key] = Spec(
                        tuple(header.get_shape()), np.dtype(_DTYPES.get(header.get_dtype(), np.uint8))
                    )
                    self._files[key] = file

    def key(self, name: str) -> str | None:
        """The checkpoint's own name for a tensor: a base model's checkpoint lacks the first part."""
        return next((key for key in (name, name.partition(".")[2]) if key in self.specs), None)

    def spec(self, name: str) -> Spec | None:
        return self.specs.get(self.key(name) or "")

    def same(self, a: str, b: str) -> bool:
        return np.array_equal(self._tensor(a), self._tensor(b))

    def read(self, stored: Stored) -> Array:
        return self._tensor(stored.name)

    def _tensor(self, name: str) -> Array:
        key = self.key(name) or name
        with safe_open(self._files[key], "numpy") as tensors:  # opened anew, as mapped pages stay resident
            array: Array = tensors.get_tensor(key)
        return array
