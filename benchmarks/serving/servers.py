"""Starts a server on a free loopback port, waits until it is healthy, and ends it."""

import contextlib
import http.client
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import NamedTuple

import psutil

from benchmarks.common import ROOT
from nxgraph.native import thread_count

HOST = "127.0.0.1"
MODEL_NAME = "benchmark"
_START_SECONDS = 180


class Server(NamedTuple):
    port: int
    process: psutil.Process
    log: Path

    @property
    def url(self) -> str:
        return f"http://{HOST}:{self.port}"


def _free_port() -> int:
    with socket.create_server((HOST, 0)) as listener:
        return int(listener.getsockname()[1])


def _is_healthy(server: Server) -> bool:
    # Another program could have taken the port, so ask only once this process listens on it.
    if not any(each.laddr.port == server.port for each in server.process.net_connections("tcp")):
        return False
    with contextlib.closing(http.client.HTTPConnection(HOST, server.port, timeout=10)) as connection:
        try:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        except OSError:
            return False


@contextlib.contextmanager
def _running(command: Sequence[object], env: Mapping[str, str]) -> Iterator[Server]:
    port = _free_port()
    words = [*map(str, command), "--host", HOST, "--port", str(port)]
    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(words, stdout=log, stderr=log, cwd=ROOT, env=env) as process,
    ):
        try:
            server = Server(port, psutil.Process(process.pid), Path(log.name))
            deadline = time.monotonic() + _START_SECONDS
            while not _is_healthy(server):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"{' '.join(words)} did not start:\n{server.log.read_text()[-2000:]}")
                time.sleep(0.1)
            yield server
        finally:
            process.kill()


def nxgraph(
    folder: Path, *options: object, keys: Sequence[str] = (), cache: Path | None = None
) -> AbstractContextManager[Server]:
    command = [sys.executable, "-m", "nxgraph", "serve", folder, "--name", MODEL_NAME, *options]
    env = {name: value for name, value in os.environ.items() if name != "NXGRAPH_API_KEY"}
    env |= {"NXGRAPH_CACHE_DIR": str(cache)} if cache else {}
    return _running(command, env | ({"NXGRAPH_API_KEY": ",".join(keys)} if keys else {}))


def llama(
    binary: Path, weights: Path, slots: int, length: int, *options: str
) -> AbstractContextManager[Server]:
    """llama.cpp's server on nxgraph's threads, with `length` tokens for each slot and no prompt reuse."""
    command = [
        *(binary.absolute(), "--model", weights, "--alias", MODEL_NAME, "--threads", thread_count()),
        *("--parallel", slots, "--ctx-size", slots * length, "--no-kv-unified", "--cont-batching"),
        *("--flash-attn", "on"),
        *("--no-cache-prompt", "--cache-ram", 0, "--slot-prompt-similarity", 0),
        *("--offline", "--no-ui", "--log-verbosity", 1, *options),
    ]
    return _running(command, os.environ)
