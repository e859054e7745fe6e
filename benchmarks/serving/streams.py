"""A light client that opens many streams at once, for any server with OpenAI's completions."""

import asyncio
import json
import socket
import time
from typing import Any, NamedTuple

import aiohttp

from benchmarks.serving.servers import MODEL_NAME, Server

_SECONDS = 300  # for one stream
_WAKE_BYTES = 1 << 15


class Sample(NamedTuple):
    """The seconds for all prompts, and each one's seconds to its first token and its text."""

    seconds: float
    first_tokens: list[float]
    texts: list[str]


def events(body: bytes) -> list[Any]:
    """The JSON events of a whole stream."""
    data = [line[6:] for line in body.splitlines() if line.startswith(b"data: ")]
    if data[-1:] != [b"[DONE]"]:
        raise ValueError(f"the stream has no end: {body[-200:]!r}")
    return [json.loads(each) for each in data[:-1]]


def checked_text(body: bytes, prompt_tokens: int, new_tokens: int) -> str:
    """A stream's text, provided that the server computed every token of the prompt and of the answer."""
    chunks = events(body)
    usage = chunks[-1]["usage"]
    counts = (
        usage["prompt_tokens"],
        usage["prompt_tokens_details"]["cached_tokens"],
        usage["completion_tokens"],
    )
    if counts != (prompt_tokens, 0, new_tokens):
        raise ValueError(f"expected {prompt_tokens} uncached and {new_tokens} new tokens, and got {usage}")
    return "".join(choice["text"] for chunk in chunks for choice in chunk["choices"])


async def _stream(session: aiohttp.ClientSession, prompt: list[int], new_tokens: int) -> tuple[float, bytes]:
    """The time of the first token, and the response's body."""
    request = {"model": MODEL_NAME, "prompt": prompt, "max_tokens": new_tokens, "temperature": 0}
    request |= {"ignore_eos": True, "stream": True, "stream_options": {"include_usage": True}}
    async with session.post("/v1/completions", json=request, raise_for_status=True) as response:
        body = b""
        while b'"text"' not in body and (line := await response.content.readline()):
            body += line
        first = time.perf_counter()
        # The server still sends each token. The client sleeps until many have come, or the connection ends.
        if response.connection and (transport := response.connection.transport):
            transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_RCVLOWAT, _WAKE_BYTES)
        return first, body + await response.content.read()


async def _run(server: Server, prompts: list[list[int]], new_tokens: int) -> Sample:
    connector, timeout = aiohttp.TCPConnector(force_close=True, limit=0), aiohttp.ClientTimeout(_SECONDS)
    async with aiohttp.ClientSession(server.url, connector=connector, timeout=timeout) as session:
        start = time.perf_counter()
        answers = await asyncio.gather(*(_stream(session, prompt, new_tokens) for prompt in prompts))
        seconds = time.perf_counter() - start
    texts = [checked_text(body, len(x), new_tokens) for x, (_, body) in zip(prompts, answers, strict=True)]
    return Sample(seconds, [first - start for first, _ in answers], texts)


def run(server: Server, prompts: list[list[int]], new_tokens: int) -> Sample:
    """Stream greedy answers of exactly `new_tokens` to all prompts at once."""
    return asyncio.run(_run(server, prompts, new_tokens))
