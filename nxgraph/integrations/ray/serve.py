"""The server's app as a Ray Serve application."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Unpack, cast

import ray

from nxgraph.api.options import Source
from nxgraph.errors import Error
from nxgraph.integrations.ray.workers import Worker, WorkerOptions, mapping, require_healthy
from nxgraph.util import keywords
from nxgraph.util.validation import boolean, whole_number

if TYPE_CHECKING:
    from fastapi import FastAPI
    from ray.serve import Application

    from nxgraph.integrations.server import Limits

# Ray's default router fills the replicas on a proxy's own node first, and its prefix-aware one cannot read an
# HTTP request. This one spreads requests over all replicas, and keeps an X-Session-Id on one of them.
_ROUTER = {
    "request_router_class": "ray.serve.experimental.consistent_hash_router.ConsistentHashRouter",
    # Replicas' shares of the requests then vary by about 3%, where Ray's default of 100 gives 10%.
    "request_router_kwargs": {"num_virtual_nodes": 1000},
}
# Ray lets this many requests past a replica's own queue, so that it still answers /health and sends its 429s.
_SPARE_REQUESTS = 64
_SHUTDOWN_SECONDS = 600
_TEXT_ARGUMENTS = ("source", "name", "revision", "tokenizer", "compiled")


@keywords.documented(WorkerOptions)
def application(
    source: Source,
    *,
    num_replicas: int | None = None,
    name: str | None = None,
    keys: str | Iterable[str] | None = None,
    allowed_hosts: Iterable[str] = (),
    allow_unauthenticated: bool = False,
    limits: Limits | Mapping[str, Any] | None = None,
    deployment: Mapping[str, Any] | None = None,
    **options: Unpack[WorkerOptions],
) -> Application:
    """An application for `ray.serve.run`, in which each replica loads `source` and serves OpenAI's API.

    `name`, `keys`, `allowed_hosts`, `allow_unauthenticated` and `limits` are those of `create_app`. The keys
    are read here, and protect every replica. `deployment` has more options for `ray.serve.deployment`.
    """
    from ray import serve

    from nxgraph.integrations.server import Limits, access

    keywords.require_known(WorkerOptions, options, "unknown option")
    worker = Worker.of(source, options)
    if not isinstance(limits, Limits):
        keywords.require_known(Limits, values := mapping("limits", limits), "unknown limit")
        limits = Limits(**values)
    arguments = {
        "name": name,
        "keys": access.read_keys(keys) or None,  # With none here, a replica reads its own environment.
        "allowed_hosts": [allowed_hosts] if isinstance(allowed_hosts, str) else list(allowed_hosts),
        "allow_unauthenticated": boolean("allow_unauthenticated", allow_unauthenticated),
        "limits": limits,
    }
    replicas = 1 if num_replicas is None else whole_number("num_replicas", num_replicas, 1)
    ongoing = limits.max_queue + _SPARE_REQUESTS
    defaults: dict[str, Any] = {
        "name": "nxgraph",
        "max_ongoing_requests": ongoing,
        "max_queued_requests": ongoing * replicas,
        "backpressure_config": {"status_code": 429, "retry_after_s": 1},
        "request_router_config": _ROUTER,
        "graceful_shutdown_timeout_s": _SHUTDOWN_SECONDS,
    }
    if num_replicas is not None:  # Ray refuses it beside an autoscaling_config.
        defaults["num_replicas"] = replicas
    given = mapping("deployment", deployment)
    given["ray_actor_options"] = {**worker.actor_options, **given.get("ray_actor_options", {})}
    replica = serve.deployment(serve.ingress()(Replica), **defaults | given)
    return cast("Application", replica.bind(worker, AppOptions(arguments)))


def build(args: Mapping[str, Any]) -> Application:
    """`application` for `serve run` and Serve configs. `args` has its arguments, as values or as JSON."""
    from nxgraph.integrations.server import access

    given = {name: value if name in _TEXT_ARGUMENTS else _parsed(value) for name, value in args.items()}
    if "source" not in given:
        raise Error("name the model, as in source=HuggingFaceTB/SmolLM2-135M-Instruct")
    if given.get("keys") not in (None, []):
        raise Error(f"Ray logs and shows an application's arguments: put the keys in {access.KEYS_VARIABLE}")
    # Otherwise a key that is set only where the config was sent from would protect nothing.
    if _runs_in_a_task() and not access.read_keys() and given.get("keys") is None:
        raise Error(
            f"a Serve config is built on the cluster, which has no {access.KEYS_VARIABLE}: set that before "
            "`ray start` on every node, or put `keys: []` in args to serve without keys"
        )
    given.pop("keys", None)
    return application(**given)


def _parsed(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    try:
        return json.loads(
            {"True": "true", "False": "false", "None": "null", "none": "null"}.get(value, value)
        )
    except ValueError:
        return value


def _runs_in_a_task() -> bool:
    return ray.is_initialized() and ray.get_runtime_context().worker.mode == ray.WORKER_MODE


@dataclass(frozen=True)
class AppOptions:
    """The arguments of `create_app` hold the keys, so they are never printed."""

    arguments: Mapping[str, Any] = field(repr=False)


class Replica:
    def __init__(self, worker: Worker, options: AppOptions) -> None:
        from nxgraph.integrations.server import access, create_app

        arguments = options.arguments
        is_decided = access.read_keys(arguments["keys"]) or arguments["allow_unauthenticated"]
        if os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1" and not is_decided:
            raise Error(f"behind HAProxy any client may look local: set keys in {access.KEYS_VARIABLE}")
        self._model = worker.load()
        self._app = create_app(self._model, **arguments)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app

    def check_health(self) -> None:
        require_healthy(self._model)

    def __del__(self) -> None:
        if hasattr(self, "_model"):
            self._model.close()
