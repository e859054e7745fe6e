"""The model as the endpoints see it: its names, its queue, and the threads that submit to it."""

import asyncio
import collections
import contextlib
import functools
import os
import time
from collections.abc import AsyncIterator, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from nxgraph.api.generation import Generation
from nxgraph.api.model import Model
from nxgraph.api.settings import nth_seed
from nxgraph.errors import Error
from nxgraph.integrations.server.errors import ApiError
from nxgraph.integrations.server.job import Job
from nxgraph.integrations.server.limits import Limits
from nxgraph.integrations.server.metrics import Metrics

_SMALL_BODY = 8192


class Service:
    def __init__(self, model: Model, name: str | None, limits: Limits) -> None:
        self.model, self.limits, self.metrics = model, limits, Metrics(model)
        folder = os.path.abspath(os.path.expanduser(model.name))
        is_local = os.path.exists(folder) or model.name.startswith(("/", ".", "~"))
        self.name = name or (os.path.basename(folder) if is_local else model.name)
        self._paths = sorted({folder, os.path.realpath(folder), model.name}, key=len, reverse=True)
        if self.name in model.adapters:
            raise Error(f"the model and an adapter are both named {self.name!r}: give the model another name")
        self.names = (self.name, *model.adapters)
        self._queued = 0
        # Each lane is one thread. The engine lets threads take turns, so no lane holds up another.
        self._lanes: dict[tuple[int, bool], ThreadPoolExecutor] = collections.defaultdict(
            lambda: ThreadPoolExecutor(1, "nxgraph-submit")
        )

    def find(self, name: str | None) -> str:
        """The name of the model or adapter that a request asks for."""
        if name is not None and name not in self.names:
            message = f"there is no model {name!r:.80}: this server has {', '.join(map(repr, self.names))}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return name or self.name

    def public(self, error: Error) -> str:
        """The library's message, without the model's folder."""
        return functools.reduce(lambda text, path: text.replace(path, self.name), self._paths, str(error))

    @contextlib.asynccontextmanager
    async def running(self, job: Job, body_bytes: int) -> AsyncIterator[list[Generation]]:
        """Start a generation for each choice, and cancel those that are left when the block ends."""
        arrived_at, generations = time.perf_counter(), list[Generation]()
        # Bodies within a factor of 16 in size share a lane, and schemas compile in lanes of their own.
        lane = self._lanes[
            ((body_bytes // _SMALL_BODY).bit_length() + 3) // 4, bool(job.fields.constraints())
        ]
        with self._places(job.num_choices):
            try:
                for index in range(job.num_choices):
                    submitted = lane.submit(self._submit, job, index)
                    try:
                        generations.append(await asyncio.wrap_future(submitted))
                    except asyncio.CancelledError:
                        submitted.add_done_callback(_cancel)
                        raise
                yield generations
            finally:
                for generation in generations:
                    self.metrics.record(generation.request, arrived_at)
                    generation.cancel()

    @contextlib.contextmanager
    def _places(self, count: int) -> Iterator[None]:
        if count > (most := min(self.limits.max_choices, self.limits.max_queue)):
            raise ApiError(f"n times the number of prompts is {count}, more than the limit of {most}", "n")
        if self._queued + count > self.limits.max_queue:
            message = f"the queue of {self.limits.max_queue} choices is full: try again later"
            raise ApiError(message, status=429, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self._queued += count
        self.metrics.queue.inc(count)
        try:
            yield
        finally:
            self._queued -= count
            self.metrics.queue.dec(count)

    def _submit(self, job: Job, index: int) -> Generation:
        name, settings = self.find(job.fields.model), dict(job.settings)
        if "seed" in settings:
            settings["seed"] = nth_seed(settings["seed"], index)
        if name != self.name:
            settings["adapter"] = name
        try:
            return self.model.submit(job.prompts[index // job.fields.n], **settings)
        except Error as error:
            if self.model.engine.closed:
                raise ApiError("the model is closed", status=503) from None
            raise ApiError(self.public(error), job.prompt_field) from None


def _cancel(submitted: Future[Generation]) -> None:
    if not submitted.cancelled() and not submitted.exception():
        submitted.result().cancel()
