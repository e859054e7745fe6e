"""A checkpoint whose layers' matrices are rounded as llama.cpp's Q4_0 rounds them, and stored in float16."""

import re
import shutil
from pathlib import Path

import ml_dtypes  # noqa: F401 (teaches numpy bfloat16)
import numpy as np
from safetensors import safe_open
from safetensors.numpy import save_file

from benchmarks.common import GPT2, cached, checkpoint
from nxgraph.graph.dtypes import Array

_IN_A_LAYER = re.compile(r"\.\d+\..*\.weight$")


def _rounded(matrix: Array) -> Array:
    """`matrix` is [out, in]."""
    import gguf

    kind = gguf.GGMLQuantizationType.Q4_0
    blocks = gguf.quantize(np.ascontiguousarray(matrix, np.float32), kind)
    return gguf.dequantize(blocks, kind).astype(np.float16)


def converted(model: str) -> Path:
    source = checkpoint(model)

    def write(path: Path) -> None:
        shutil.copytree(source, path, ignore=shutil.ignore_patterns("*.safetensors"))
        with safe_open(source / "model.safetensors", "numpy") as file:
            tensors = {name: file.get_tensor(name) for name in file.offset_keys()}
        for name, tensor in tensors.items():
            if tensor.ndim == 2 and _IN_A_LAYER.search(name):
                tensors[name] = _rounded(tensor.T).T.copy() if model == GPT2 else _rounded(tensor)
        save_file(tensors, path / "model.safetensors")

    return cached(f"{model}-{source.name[:12]}-q4_0-rounding", write)
