"""The model as the endpoints see it: its names, its queue, and the threads that submit to it."""

import asyncio
import collections
import contextlib
import functools
import math
import os
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeAlias

from nxgraph.api.generation import Generation
from nxgraph.api.model import Model
from nxgraph.api.settings import nth_seed
from nxgraph.api.text.frozen_tokenizer import FrozenTokenizer
from nxgraph.engine.request import Request
from nxgraph.errors import Error
from nxgraph.integrations.server.errors import ApiError
from nxgraph.integrations.server.job import Job
from nxgraph.integrations.server.limits import MAX_TOTAL_LOGPROBS, Limits
from nxgraph.integrations.server.metrics import Metrics

_SMALL_BODY = 8192
Endpoint: TypeAlias = Callable[[bytes, str, FrozenTokenizer], Job]


class Service:
    def __init__(self, model: Model, name: str | None, limits: Limits) -> None:
        self.model, self.limits, self.metrics = model, limits, Metrics(model)
        folder = os.path.abspath(os.path.expanduser(model.name))
        is_local = os.path.exists(folder) or model.name.startswith(("/", ".", "~"))
        self.name = name or (os.path.basename(folder) if is_local else model.name)
        paths = {folder, os.path.realpath(folder), model.name} if is_local else set()
        self._paths = sorted((path for path in paths if os.sep in path), key=len, reverse=True)
        if self.name in model.adapters:
            raise Error(f"the model and an adapter are both named {self.name!r}: give the model another name")
        self.names = (self.name, *model.adapters)
        self._tokenizer, self.queued = FrozenTokenizer(model.tokenizer), 0
        self._threads: dict[tuple[int, int, bool], ThreadPoolExecutor] = collections.defaultdict(
            lambda: ThreadPoolExecutor(1, "nxgraph-submit")
        )

    def find(self, name: str | None) -> str:
        """The name of the model or adapter that a request asks for."""
        if name is not None and name not in self.names:
            message = f"there is no model {name!r:.80}: this server has {', '.join(map(repr, self.names))}"
            raise ApiError(message, "model", status=404, code="model_not_found")
        return name or self.name

    def _public(self, error: Error) -> str:
        """The library's message, without the model's folder."""
        return functools.reduce(lambda text, path: text.replace(path, self.name), self._paths, str(error))

    @contextlib.contextmanager
    def failing(self, job: Job) -> Iterator[None]:
        """Turn the failure of a running generation into an error for its client."""
        try:
            yield
        except Error as error:
            if job.constrained_by and str(error).startswith("the output cannot follow"):
                raise ApiError(str(error), job.constrained_by) from None
            raise ApiError(self._public(error), status=503 if self.model.engine.closed else 500) from None

    def _thread(self, body: bytes, num_choices: int = 1, *, compiles: bool = False) -> ThreadPoolExecutor:
        """The thread for requests that cost about as much as this one to prepare and to run.

        The engine lets submitting threads take turns, so a small request never queues behind a large one.
        """
        size = int(math.log(max(len(body) / _SMALL_BODY * 16, 1), 16))
        return self._threads[size, int(math.log(num_choices, 8)), compiles]

    async def make_job(self, kind: Endpoint, body: bytes, caller: str) -> Job:
        with self.places(1):
            return await asyncio.wrap_future(self._thread(body).submit(kind, body, caller, self._tokenizer))

    @contextlib.asynccontextmanager
    async def running(self, job: Job, body: bytes, arrived_at: float) -> AsyncIterator[list[Generation]]:
        """Start a generation for each choice, and cancel those that are left when the block ends."""
        generations, num_logprobs = list[Generation](), 0
        with self.places(job.num_choices):
            thread = self._thread(body, job.num_choices, compiles=bool(job.constrained_by))
            try:
                for index in range(job.num_choices):
                    submitted = thread.submit(self._submit, job, index)
                    try:
                        generations.append(await asyncio.wrap_future(submitted))
                    except asyncio.CancelledError:
                        submitted.add_done_callback(_cancel)
                        raise
                    if job.num_choices > 1 and index % job.fields.n == 0:
                        num_logprobs += job.fields.n * _most_logprobs(generations[-1].request)
                    if num_logprobs > MAX_TOTAL_LOGPROBS:
                        raise ApiError(
                            f"the choices could have more than {MAX_TOTAL_LOGPROBS:,} log-probabilities: "
                            "ask for fewer choices or alternatives, or lower max_tokens",
                            "logprobs",
                        )
                yield generations
            finally:
                for generation in generations:
                    self.metrics.record(generation.request, arrived_at)
                    generation.cancel()

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Hold places in the queue during the block."""
        if count > (most := min(self.limits.max_choices, self.limits.max_queue)):
            raise ApiError(f"n times the number of prompts is {count}, more than the limit of {most}", "n")
        if self.queued + count > self.limits.max_queue:
            message = f"the queue of {self.limits.max_queue} choices is full: try again later"
            raise ApiError(message, status=429, code="rate_limit_exceeded", headers={"Retry-After": "1"})
        self.queued += count
        self.metrics.queue.inc(count)
        try:
            yield
        finally:
            self.queued -= count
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
            raise job.refusal(self._public(error)) from None


def _most_logprobs(request: Request) -> int:
    alternatives = request.params.logprobs
    return (
        0
        if alternatives is None
        else (1 + alternatives) * (request.num_scored + request.params.max_new_tokens)
    )


def _cancel(submitted: Future[Generation]) -> None:
    if not submitted.cancelled() and not submitted.exception():
        submitted.result().cancel()
