"""A real server on loopback, and a tiny checkpoint to serve."""

import contextlib
import dataclasses
import json
import socket
import threading
import time

import httpx2
import openai
import tiny
import uvicorn
from chats import new_tokenizer

from nxgraph.integrations.server import create_app

# The comment tells the library how this model marks up reasoning and calls.
TEMPLATE = (
    "{# </think> <tool_call> #}{% for tool in tools or [] %}{{ tool | tojson }}{% endfor %}"
    "{% for m in messages %}{{ '<|open|>' + m.role + '\\n' + m.content | default('') }}"
    "{% for call in m.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}<|close|>{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant{{ ' brief' if enable_thinking is false }}{% endif %}"
)
CHAT = [{"role": "user", "content": "Hello"}]


def save(folder):
    """Save a checkpoint with a tokenizer, and return transformers' model of it."""
    tokenizer = new_tokenizer(template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    sizes = dict(vocab_size=len(tokenizer), max_position_embeddings=2048, eos_token_id=tokenizer.eos_token_id)
    return tiny.save(folder, **tiny.LLAMA | sizes)


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.005)


@dataclasses.dataclass
class Server:
    port: int
    client: openai.OpenAI
    http: httpx2.Client

    def send(self, body, path="/v1/completions", receive_buffer=None):
        """Post on a socket of its own, and return that without reading from it."""
        connection, data = socket.socket(), json.dumps(body)
        if receive_buffer:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, receive_buffer)
        connection.connect(("127.0.0.1", self.port))
        headers = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
        connection.sendall(f"POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{data}".encode())
        return connection

    def metric(self, name):
        lines = (line.rpartition(" ") for line in self.http.get("/metrics").text.splitlines())
        return sum(float(value) for sample, _, value in lines if sample == f"nxgraph_{name}")


@contextlib.contextmanager
def connected(port):
    url = f"http://127.0.0.1:{port}"
    with httpx2.Client(base_url=url, trust_env=False, timeout=120) as http:
        yield Server(
            port, openai.OpenAI(base_url=f"{url}/v1", api_key="-", max_retries=0, http_client=http), http
        )


@contextlib.contextmanager
def serving(model, **options):
    app = create_app(model, **{"keys": ()} | options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 16384)  # so that a stalled client shows soon
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            with connected(listener.getsockname()[1]) as connection:
                yield connection
        finally:
            server.should_exit = True
            thread.join()
