"""Runs a job for as long as its client listens, and sends the result whole or as events."""

import asyncio
import json
import time
from collections.abc import Awaitable, Callable

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from nxgraph.api.generation import Generation
from nxgraph.integrations.server.errors import for_client
from nxgraph.integrations.server.job import Json
from nxgraph.integrations.server.service import Endpoint, Service

_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]


class Reply(Response):
    """Unlike Starlette's responses, this one notices a client that leaves before anything is sent."""

    def __init__(self, service: Service, endpoint: Endpoint, body: bytes, caller: str) -> None:
        super().__init__()
        self._service, self._endpoint, self._sent, self._caller = service, endpoint, body, caller

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_in_time(message: Message) -> None:
            try:
                async with asyncio.timeout(self._service.limits.client_timeout):
                    await send(message)
            except OSError:  # This includes the timeout.
                raise ClientDisconnect from None

        async def listen() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            raise ClientDisconnect

        arrived_at = time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            listening = tasks.create_task(listen())
            self._job = job = await self._service.make_job(self._endpoint, self._sent, self._caller)
            kind = job.chunk_object if job.fields.stream else job.whole_object
            name = self._service.find(job.fields.model)
            self._head: Json = {"id": job.id, "object": kind, "created": job.created, "model": name}
            async with self._service.running(job, self._sent, arrived_at) as generations:
                if job.fields.stream:
                    await send_in_time(
                        {"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS}
                    )
                    body = await self._stream(generations, send_in_time)
                else:
                    body = await self._whole(generations)
            listening.cancel()
        if job.fields.stream:
            await send_in_time({"type": "http.response.body", "body": body})
        else:
            await Response(body, media_type="application/json")(scope, receive, send_in_time)

    async def _whole(self, generations: list[Generation]) -> bytes:
        def body() -> bytes:
            choices = [self._job.choice(n, each) for n, each in enumerate(generations)]
            return _to_json(self._head | {"choices": choices, "usage": self._usage(generations)}).encode()

        with self._service.failing(self._job):
            for generation in generations:
                await asyncio.wrap_future(generation.request.done)
            return await asyncio.to_thread(body)  # Writing out log-probabilities takes a while.

    async def _stream(
        self, generations: list[Generation], send: Callable[[Message], Awaitable[None]]
    ) -> bytes:
        """Send the choices' events as they come, and return the last events."""
        with_usage = self._job.fields.stream_options.include_usage
        head = self._head | ({"usage": None} if with_usage else {})

        async def send_choice(index: int, generation: Generation) -> None:
            with self._service.failing(self._job):
                async for chunk in self._job.chunks(index, generation):
                    event = _event(head | {"choices": [chunk]})
                    await send({"type": "http.response.body", "body": event, "more_body": True})

        try:
            async with asyncio.TaskGroup() as tasks:
                for index, generation in enumerate(generations):
                    tasks.create_task(send_choice(index, generation))
        except ExceptionGroup as errors:
            if errors.subgroup(ClientDisconnect):
                raise
            return _event(for_client(errors).body())
        usage = _event(head | {"choices": [], "usage": self._usage(generations)}) if with_usage else b""
        return usage + b"data: [DONE]\n\n"

    def _usage(self, generations: list[Generation]) -> Json:
        """A prompt counts once, however many choices it has."""
        requests = [generation.request for generation in generations]
        prompts = requests[:: self._job.fields.n]
        prompt = sum(each.prompt_length for each in prompts)
        new = sum(len(each.new_tokens) for each in requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": new,
            "total_tokens": prompt + new,
            "prompt_tokens_details": {"cached_tokens": sum(each.cached_tokens for each in prompts)},
        }


def _event(data: Json) -> bytes:
    return f"data: {_to_json(data)}\n\n".encode()
