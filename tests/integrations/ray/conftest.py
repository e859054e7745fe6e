import os
import secrets
import shutil
import socket
import tempfile
from pathlib import Path

import pytest

import nxgraph as nx

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny Llama with a chat template."""
    import chats
    import tiny

    folder = tmp_path_factory.mktemp("ray") / "tiny"
    tokenizer = chats.new_tokenizer(template=chats.TEMPLATES["llama3"])
    tiny.save(folder, **tiny.LLAMA | dict(vocab_size=len(tokenizer), max_position_embeddings=2**18))
    tokenizer.save_pretrained(folder)
    return folder


@pytest.fixture(scope="session")
def model(folder):
    with nx.load(folder) as model:
        yield model


@pytest.fixture(scope="session", autouse=True)
def isolated():
    """Ray looks for cloud metadata and public addresses as it starts, which many of its calls make it do."""
    interfaces = [name for _, name in socket.if_nameindex()]
    if interfaces != ["lo"] or os.environ.get("RAY_USAGE_STATS_ENABLED") != "0":
        pytest.fail(
            f"Ray may start only with loopback alone, and there is {interfaces}: use scripts/test-ray"
        )


@pytest.fixture(scope="session")
def cluster(isolated, compile_cache):
    """Two nodes, with Ray's token authentication. A test that kills the second adds another."""
    from two_nodes import TwoNodes

    root = tempfile.mkdtemp(prefix="ray-", dir="/tmp")  # A socket's path must be short.
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("NXGRAPH_API_KEY", raising=False)
        patch.setenv("RAY_TMPDIR", root)
        patch.setenv("RAY_AUTH_TOKEN", secrets.token_hex(32))  # or Ray would write one in the home folder
        patch.setenv("RAY_memory_monitor_refresh_ms", "0")  # Other programs' memory must not kill a worker.
        # Ray then finds a dead node in 2 seconds, not 15. A busy one still has 10 seconds for each check.
        patch.setenv("RAY_health_check_period_ms", "400")
        patch.setenv("RAY_SERVE_WORKER_PROXY_HTTP_PORT", "8001")  # The nodes share one address.
        # Workers need no torch, and transformers would spend seconds on importing it in each one.
        Path(root, "sitecustomize.py").write_text("import sys\nsys.modules['torch'] = None\n")
        paths = [root, HERE, HERE.parents[1] / "support"]
        patch.setenv("PYTHONPATH", os.pathsep.join(map(str, paths)), prepend=os.pathsep)
        cluster = TwoNodes(root)
        try:
            cluster.start()
            yield cluster
        finally:
            cluster.stop()
            shutil.rmtree(root, ignore_errors=True)
