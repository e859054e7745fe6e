"""Runs a job for as long as its client listens, and sends the result whole or as events."""

import asyncio
import contextlib
import json
import time

from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from nxgraph.api.generation import Generation
from nxgraph.integrations.server.errors import ApiError, for_client
from nxgraph.integrations.server.job import Job, Json
from nxgraph.integrations.server.service import Endpoint, Service

_to_json = json.JSONEncoder(allow_nan=False, separators=(",", ":")).encode
_EVENT_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
# Sending a chunk takes CPU time from the model, so with many streams each waits and sends several tokens.
_PAUSE_EACH, _LONGEST_PAUSE = 0.002, 0.05  # seconds


class Reply(Response):
    """Unlike Starlette's responses, this one notices a client that leaves before anything is sent."""

    def __init__(self, service: Service, endpoint: Endpoint, body: bytes, caller: str) -> None:
        super().__init__()
        self._service, self._endpoint, self._request_body, self._caller = service, endpoint, body, caller

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        body, is_stream = await self._run(receive, send)
        # The job has been freed, so this can wait for a stalled client until its connection ends.
        self._request_body = b""
        with contextlib.suppress(OSError):
            if is_stream:
                await send({"type": "http.response.body", "body": body})
            else:
                await Response(body, media_type="application/json")(scope, receive, send)

    async def _run(self, receive: Receive, send: Send) -> tuple[bytes, bool]:
        """The part of the response that is left to send, and whether it is a stream."""

        async def listen() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass
            raise ClientDisconnect

        service, arrived_at = self._service, time.perf_counter()
        async with asyncio.TaskGroup() as tasks:
            listening = tasks.create_task(listen())
            job = await service.make_job(self._endpoint, self._request_body, self._caller)
            kind = job.chunk_object if job.fields.stream else job.whole_object
            name = service.find(job.fields.model)
            head = {"id": job.id, "object": kind, "created": job.created, "model": name}
            async with service.running(job, self._request_body, arrived_at) as generations:
                if job.fields.stream:
                    body = await self._stream(job, head, generations, send)
                else:
                    body = await self._whole(job, head, generations)
            listening.cancel()
        return body, job.fields.stream

    async def _whole(self, job: Job, head: Json, generations: list[Generation]) -> bytes:
        def body() -> bytes:
            # One call for all choices would hold the GIL, and all their objects, for too long.
            choices = b",".join(_to_json(job.choice(n, each)).encode() for n, each in enumerate(generations))
            others = _to_json(head | {"usage": _usage(job, generations)}).encode()
            return b'%b,"choices":[%b]}' % (others.removesuffix(b"}"), choices)

        with self._service.failing(job):
            for generation in generations:
                await asyncio.wrap_future(generation.request.done)
            return await asyncio.to_thread(body)

    async def _stream(self, job: Job, head: Json, generations: list[Generation], send: Send) -> bytes:
        """Send the choices' events as they come, and return the last events."""
        if with_usage := job.fields.stream_options.include_usage:
            head = head | {"usage": None}

        async def send_in_time(message: Message) -> None:
            try:
                async with asyncio.timeout(seconds := self._service.limits.client_timeout):
                    await send(message)
            except TimeoutError:
                raise ApiError(f"the client read nothing for {seconds:g} seconds", status=408) from None
            except OSError:
                raise ClientDisconnect from None

        async def send_choice(index: int, generation: Generation) -> None:
            with self._service.failing(job):
                async for chunk in job.chunks(index, generation):
                    event = _event(head | {"choices": [chunk]})
                    await send_in_time({"type": "http.response.body", "body": event, "more_body": True})
                    if not generation.request.ended:
                        await asyncio.sleep(min(_PAUSE_EACH * (self._service.queued - 1), _LONGEST_PAUSE))

        await send_in_time({"type": "http.response.start", "status": 200, "headers": _EVENT_HEADERS})
        try:
            async with asyncio.TaskGroup() as tasks:
                for index, generation in enumerate(generations):
                    tasks.create_task(send_choice(index, generation))
        except ExceptionGroup as errors:
            return _event(for_client(errors).body())
        usage = _event(head | {"choices": [], "usage": _usage(job, generations)}) if with_usage else b""
        return usage + b"data: [DONE]\n\n"


def _usage(job: Job, generations: list[Generation]) -> Json:
    """A prompt counts once, however many choices it has."""
    requests = [generation.request for generation in generations]
    prompts = requests[:: job.fields.n]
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
