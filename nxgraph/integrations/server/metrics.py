"""What /metrics reports. No label comes from a request."""

from typing import Any

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from nxgraph.api.model import Model
from nxgraph.engine.request import Request

_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(self, model: Model) -> None:
        self._model, self._registry = model, CollectorRegistry()
        ProcessCollector(registry=self._registry)
        own: dict[str, Any] = {"namespace": "nxgraph", "registry": self._registry}
        self.responses = Counter("responses", "HTTP responses.", ["status"], **own)
        self.queue = Gauge("queue_choices", "Choices that are running or waiting.", **own)
        self._choices = Counter("choices", "Choices that have ended.", ["finish_reason"], **own)
        self._tokens = Counter("tokens", "Prompt, cached prompt and completion tokens.", ["kind"], **own)
        self._first = Histogram("time_to_first_token_seconds", "From arrival.", buckets=_SECONDS, **own)
        self._whole = Histogram("choice_duration_seconds", "From arrival.", buckets=_SECONDS, **own)
        self._pages = Gauge("cache_pages", "Pages of the KV cache.", ["pool", "state"], **own)

    def record(self, request: Request, arrived_at: float) -> None:
        """Count a choice that has ended or is about to be cancelled."""
        self._choices.labels(request.finish_reason or "aborted").inc()
        self._tokens.labels("prompt").inc(request.prompt_length)
        self._tokens.labels("cached").inc(request.cached_tokens)
        self._tokens.labels("completion").inc(len(request.tokens) - request.prompt_length)
        if request.first_token_at:
            self._first.observe(request.first_token_at - arrived_at)
        if request.finish_reason and request.ended_at:
            self._whole.observe(request.ended_at - arrived_at)

    def render(self) -> bytes:
        """Prometheus's text format. This waits for the engine's current step."""
        for pool, usage in enumerate([] if self._model.engine.closed else self._model.cache_usage()):
            free = usage.capacity - usage.held - usage.idle
            for state, pages in (("held", usage.held), ("idle", usage.idle), ("free", free)):
                self._pages.labels(pool, state).set(pages)
        return generate_latest(self._registry)
