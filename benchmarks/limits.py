"""The most tokens a second that this machine's memory and arithmetic allow."""

import math
import os
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import THREADS
from nxgraph.api.model import Model
from nxgraph.cli.workloads import Workload
from nxgraph.graph.dtypes import float32
from nxgraph.graph.node import Spec
from nxgraph.quant.int8 import INT8


class Machine(NamedTuple):
    bytes_per_second: float
    flops: float


def measure_machine() -> Machine:
    with tempfile.TemporaryDirectory() as folder:
        program, source = Path(folder, "limits"), Path(__file__).with_suffix(".c")
        flags = ["-O2", "-march=native", "-ffp-contract=fast", "-fopenmp"]
        subprocess.run(["cc", *flags, source, "-o", program], check=True)
        output = subprocess.check_output([program], env=os.environ | {"OMP_NUM_THREADS": str(THREADS)})
    return Machine(*map(float, output.split()))


class Cost(NamedTuple):
    """What a token takes. Tables that are only looked up are left out."""

    layer_weights: int
    head_weights: int
    weight_bytes: float  # for each weight
    cache_bytes: int  # for each token of context
    attention_flops: int  # likewise

    @staticmethod
    def of(model: Model) -> "Cost":
        manifest, config = model.programs.model.manifest, model.config
        # In the benchmarks' checkpoints, just the layers' tensors have a number in their names.
        layers = [
            stored
            for name, stored in manifest.declared.items()
            if len(stored.shape) == 2 and any(part.isdigit() for part in name.split("."))
        ]
        spec = manifest.index and manifest.index.spec(layers[0].name)
        assert spec
        return Cost(
            sum(math.prod(stored.shape) for stored in layers),
            model.vocab_size * config.hidden_size,
            spec.dtype.itemsize,
            model.programs.pools.token_bytes,
            4 * config.hidden_size * config.num_hidden_layers,
        )

    def in_int8(self) -> "Cost":
        return self._replace(weight_bytes=INT8.nbytes(Spec((1, 1024), float32)) / 1024)


def limit(machine: Machine, cost: Cost, workload: Workload) -> float:
    """A step reads the weights and the cache once, and does its arithmetic meanwhile."""
    rows, prompt = workload.rows, workload.prompt
    tokens, context = (rows, prompt + workload.steps / 2) if workload.steps else (rows * prompt, prompt / 2)
    read = (cost.layer_weights + cost.head_weights) * cost.weight_bytes + rows * context * cost.cache_bytes
    flops = tokens * (2 * cost.layer_weights + context * cost.attention_flops) + rows * 2 * cost.head_weights
    return tokens / max(read / machine.bytes_per_second, flops / machine.flops)
