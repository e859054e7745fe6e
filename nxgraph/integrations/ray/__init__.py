"""Many machines, on Ray: a Ray Data stage and a Ray Serve application. See docs/cluster.md."""

import importlib.util

from nxgraph.errors import Error

if importlib.util.find_spec("ray") is None:
    raise Error("this needs Ray: pip install 'nxgraph[ray]'")

from nxgraph.integrations.ray.data import generate
from nxgraph.integrations.ray.serve import application, build

__all__ = ["application", "build", "generate"]
