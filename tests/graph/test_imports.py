"""The graph does not need the operations until a Tensor's method is called."""

import subprocess
import sys

import nxgraph as nx

# A bare package stands in for nxgraph, whose __init__ would always import the modules in one order.
SCRIPT = """
import importlib, pkgutil, sys, types

root = sys.argv[1]
for package in ("graph", "ops"):
    for module in pkgutil.iter_modules([f"{root}/{package}"]):
        for name in [name for name in sys.modules if name.startswith("nxgraph")]:
            del sys.modules[name]
        sys.modules["nxgraph"] = types.ModuleType("nxgraph")
        sys.modules["nxgraph"].__path__ = [root]
        importlib.import_module(f"nxgraph.{package}.{module.name}")
        assert ("nxgraph.ops" in sys.modules) == (package == "ops"), module.name

        from nxgraph.graph.tensor import tensor
        from nxgraph.graph.trace import Trace

        with Trace():
            x = tensor([[1.0, 2.0]])
            assert (x.T @ x + 1)[0].sum().shape == ()
"""


def test_any_module_of_graph_or_ops_can_be_imported_first():
    subprocess.run([sys.executable, "-c", SCRIPT, nx.__path__[0]], check=True)
