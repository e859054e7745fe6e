"""A Ray cluster of two nodes on this machine."""

import contextlib
import re
import time
from pathlib import Path

import psutil
import ray
from ray.cluster_utils import Cluster

PATIENCE = 300  # seconds, after which a test gives up


def wait_for(condition):
    """The condition's first true value."""
    deadline = time.monotonic() + PATIENCE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return value


def from_the_manual(language, source):
    """The code blocks of docs/cluster.md in this language, with `source` for their model."""
    page = (Path(__file__).parents[3] / "docs/cluster.md").read_text(encoding="utf-8")
    page = re.sub(r"(HuggingFaceTB|meta-llama)/[\w.-]+", str(source), page)
    return re.findall(rf"^```{language}\n(.*?)^```", page, re.DOTALL | re.MULTILINE)


class TwoNodes:
    def __init__(self, root):
        self.root = Path(root)

    def start(self):
        self._cluster = Cluster()
        # The resource "seat" puts one actor on each node.
        self._cluster.add_node(num_cpus=4, resources={"seat": 1}, dashboard_port=8265)
        self.add_second()
        ray.init(address=self._cluster.address)

    def add_second(self):
        self.second = self._cluster.add_node(num_cpus=4, resources={"seat": 1, "neuron_cores": 4})

    def kill_second(self):
        """Kill the node and its workers at once, as when a machine goes down."""
        raylet = psutil.Process(self.second.all_processes["raylet"][0].process.pid)
        for process in [raylet, *raylet.children(recursive=True)]:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        self._cluster.remove_node(self.second, allow_graceful=False)

    def stop(self):
        ray.shutdown()
        self._cluster.shutdown()
