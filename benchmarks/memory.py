"""Peak resident memory of a new process that loads a model with its default draft, and generates."""

import tempfile
from pathlib import Path

from benchmarks import common, results
from benchmarks.common import PYTHIA, SMOL_360M
from benchmarks.tables import table

# Not getrusage, whose peak is inherited from the parent process.
_SCRIPT = """
import re, sys, nxgraph
from benchmarks.common import wait_until_idle
model = nxgraph.load(sys.argv[1], tp=int(sys.argv[2]))
for count in 128, 16:  # The draft's copy is complete after the first answer.
    model.generate("Once upon a time", min_new_tokens=count, max_new_tokens=count, temperature=0.8, seed=0)
    wait_until_idle()
print(re.search(r"VmHWM:\\s*(\\d+) kB", open("/proc/self/status").read())[1], flush=True)
"""


def measure(model: str, tp: int) -> results.Figures:
    folder = common.checkpoint(model)
    with (
        tempfile.TemporaryDirectory() as cache,
        common.start_python("-c", _SCRIPT, folder, tp, env={"NXGRAPH_CACHE_DIR": cache}) as process,
    ):
        peak = 1024 * int(common.read_line(process))
    return {"peak": peak, "checkpoint": (folder / "model.safetensors").stat().st_size}


def render(folder: Path) -> str:
    rows = [
        [model, tp, *(f"{figures[name] / 1e9:.2f} GB" for name in ("checkpoint", "peak"))]
        for model, stored in results.load(folder, "memory").items()
        for tp, figures in sorted(stored.items())
    ]
    return table(["model", "tp", "checkpoint", "peak"], rows)


def main() -> None:
    parser = common.parser(__doc__, [PYTHIA, SMOL_360M])
    parser.add_argument("--tp", type=common.positive, nargs="+", default=[1], help="numbers of devices")
    options = parser.parse_args()
    for model in options.models:
        for tp in options.tp:
            results.store(options.results, "memory", model, str(tp), measure(model, tp))
    print(render(options.results))


if __name__ == "__main__":
    main()
