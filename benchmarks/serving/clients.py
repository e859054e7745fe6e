"""The endurance run's clients: those that read their response, and those that leave or stop reading."""

import asyncio
import socket
from collections.abc import Callable

import aiohttp
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.serving.servers import HOST, Server
from benchmarks.serving.workload import KEYS, Abandoned, Post

SECONDS = 60  # after which a request counts as lost
_RUNNING_SECONDS = 0.1
_LAST_READ = {"headers": b"\r\n\r\n", "streaming": b'"delta":{"content"'}


def _headers(key: str) -> dict[str, str]:
    return {"Authorization": f"Bearer {key}", "Content-Type": "application/json"}


def session(server: Server) -> aiohttp.ClientSession:
    # uvicorn closes an idle connection after five seconds, which could cross with its reuse.
    connector = aiohttp.TCPConnector(keepalive_timeout=1)
    return aiohttp.ClientSession(server.url, connector=connector, timeout=aiohttp.ClientTimeout(SECONDS))


async def send(session: aiohttp.ClientSession, post: Post) -> tuple[int, bytes]:
    async with session.post(post.path, data=post.body, headers=_headers(post.key)) as response:
        return response.status, await response.read()


async def metrics(session: aiohttp.ClientSession) -> Callable[..., int]:
    """A function that adds up the samples of /metrics with a given name and labels."""
    async with session.get("/metrics", headers=_headers(KEYS[0]), raise_for_status=True) as response:
        samples = [
            x for family in text_string_to_metric_families(await response.text()) for x in family.samples
        ]

    def total(name: str, **labels: str) -> int:
        if not (named := [each for each in samples if each.name == f"nxgraph_{name}"]):
            raise SystemExit(f"/metrics has no {name}")
        return round(sum(each.value for each in named if labels.items() <= each.labels.items()))

    return total


async def advance(connection: socket.socket, server: Server, call: Abandoned) -> None:
    """Take a request as far as its stage on a new socket, which the caller closes."""
    loop, (path, body, key) = asyncio.get_running_loop(), call.post
    connection.setblocking(False)
    if call.stage == "stalled":  # Loopback's usual buffers would hold the whole answer.
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2048)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1024)
    headers = _headers(key) | {"Host": f"{HOST}:{server.port}", "Content-Length": str(len(body))}
    head = f"POST {path} HTTP/1.1\r\n" + "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    sent, read = body[: len(body) // 2] if call.stage == "sending" else body, b""
    async with asyncio.timeout(SECONDS):
        await loop.sock_connect(connection, (HOST, server.port))
        await loop.sock_sendall(connection, head.encode() + b"\r\n" + sent)
        while _LAST_READ.get(call.stage, b"") not in read:
            if not (more := await loop.sock_recv(connection, 4096)):
                raise ConnectionError(f"the response ended early: {read[-200:]!r}")
            read += more
            if not b"HTTP/1.1 200".startswith(read[:12]):
                raise ConnectionError(f"the request was refused: {read[:400]!r}")
    if call.stage == "running":
        await asyncio.sleep(_RUNNING_SECONDS)
