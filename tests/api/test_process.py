"""Loading leaves the user's process as it found it."""

import gc
import os
import subprocess
import sys

from folders import weights, write, write_tokenizer

import nxgraph as nx
from nxgraph.checkpoint.tensors import Checkpoint

FIRST_LOAD = """
import logging, multiprocessing, os, random, sys, threading, warnings
import numpy as np, tqdm, nxgraph as nx
from IPython.core.interactiveshell import InteractiveShell

def state():
    return dict(
        environment=dict(os.environ),
        warnings=list(warnings.filters),
        logging=list(logging.getLogger("transformers").filters),
        hidden_modules=[name for name, module in sys.modules.items() if module is None],
        random=random.getstate(),
        start_method=multiprocessing.get_start_method(allow_none=True),
        threads=threading.enumerate(),
        tqdm=dict(vars(tqdm.tqdm)),
    )

shell = InteractiveShell.instance()
shell.run_cell("def f():\\n    kept = 42\\n    1 / 0\\nf()")
np.random.seed(0)
shell.run_cell("import nxgraph as nx; nx.load(%r)" % sys.argv[1], store_history=True).raise_error()
assert multiprocessing.get_start_method(allow_none=True) is None
assert "tqdm_monitor" not in [thread.name for thread in threading.enumerate()]
# Importing JAX and torch has effects of their own, so the rest is compared around a later load.
before = state()
nx.load(sys.argv[1]).close()
assert state() == before
assert np.random.rand() == np.random.RandomState(0).rand()
assert type(shell.user_ns["_"]) is nx.Model
assert "kept" in sys.last_traceback.tb_next.tb_next.tb_frame.f_locals
"""


def test_the_first_load_in_a_notebook(tmp_path):
    command = [sys.executable, "-c", FIRST_LOAD, write_tokenizer(write(tmp_path / "model", weights()))]
    subprocess.run(command, check=True, env=os.environ | {"IPYTHONDIR": str(tmp_path)})


def test_the_garbage_collector_stays_on(tmp_path, monkeypatch):
    def read(checkpoint, stored, read=Checkpoint.read):
        assert gc.isenabled()
        return read(checkpoint, stored)

    monkeypatch.setattr(Checkpoint, "read", read)
    nx.load(write(tmp_path, weights())).close()
