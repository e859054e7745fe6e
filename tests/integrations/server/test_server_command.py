"""`nxgraph serve`."""

import os
import re
import signal
import socket
import subprocess
import sys

import psutil
import pytest
from serving import connected

from nxgraph import cli


@pytest.fixture
def refusal(capsys, monkeypatch):
    """What the command says for a model that does not exist, which shows what it checks before loading."""
    monkeypatch.delenv("NXGRAPH_API_KEY", raising=False)

    def refusal(*arguments):
        assert cli.run(["serve", "/no/such/model", *arguments]) == 1
        return capsys.readouterr().err

    return refusal


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_another_address_needs_keys_or_an_opt_out(refusal, monkeypatch, host):
    def never_bind(address, **_):
        raise OSError(0, f"asked for {address}")

    monkeypatch.setattr(socket, "create_server", never_bind)
    assert "set API keys in NXGRAPH_API_KEY" in refusal("--host", host)
    assert "asked for ('127.0.0.1', 8000)" in refusal()
    assert f"asked for ({host!r}, 8000)" in refusal("--host", host, "--allow-unauthenticated")
    monkeypatch.setenv("NXGRAPH_API_KEY", "key")
    assert f"asked for ({host!r}, 8000)" in refusal("--host", host)


def test_a_busy_port_and_empty_keys_are_refused_before_loading(refusal, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "already in use" in refusal("--port", str(taken.getsockname()[1]))
    monkeypatch.setenv("NXGRAPH_API_KEY", " ")
    assert "NXGRAPH_API_KEY is set but holds no key" in refusal("--port", "0")


def test_sigterm_finishes_running_requests_and_nothing_is_logged(checkpoint):
    command = [sys.executable, "-m", "nxgraph", "serve", checkpoint, "--port", "0", "--name", "m"]
    environment = os.environ | {"NXGRAPH_API_KEY": "key"}
    with subprocess.Popen(
        [*command, "--max-length", "512"],
        env=environment,
        text=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    ) as process:
        try:
            ready = re.fullmatch(
                r"nxgraph: serving m at http://127.0.0.1:(\d+)/v1\n", process.stdout.readline()
            )
            with connected(int(ready[1])) as server:
                assert server.http.get("/v1/models?key=key").status_code == 401
                stream = server.client.with_options(api_key="key").completions.create(
                    model="m",
                    prompt="a",
                    max_tokens=9999,
                    stream=True,
                    stream_options={"include_usage": True},
                    extra_body={"ignore_eos": True},
                )
                sockets = psutil.Process(process.pid).net_connections()
                assert {each.laddr for each in sockets} == {("127.0.0.1", server.port)}
                process.send_signal(signal.SIGTERM)
                assert list(stream)[-1].usage.total_tokens == 512
            assert (process.stdout.read(), process.wait()) == ("", 0)
        finally:
            process.kill()
