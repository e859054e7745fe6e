"""The routes."""

import time
from collections.abc import Iterable

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from nxgraph.api.model import Model
from nxgraph.api.text.frozen_tokenizer import require_tokenizer
from nxgraph.checkpoint.generation_config import require_supported
from nxgraph.integrations.server import body
from nxgraph.integrations.server.access import Access
from nxgraph.integrations.server.chat import ChatJob
from nxgraph.integrations.server.completions import CompletionJob
from nxgraph.integrations.server.errors import ApiError, ErrorMiddleware, routing_error
from nxgraph.integrations.server.job import Json
from nxgraph.integrations.server.limits import Limits
from nxgraph.integrations.server.reply import Reply
from nxgraph.integrations.server.service import Endpoint, Service
from nxgraph.util.validation import boolean


def create_app(
    model: Model,
    *,
    name: str | None = None,
    keys: str | Iterable[str] | None = None,
    allowed_hosts: Iterable[str] = (),
    allow_unauthenticated: bool = False,
    limits: Limits | None = None,
) -> FastAPI:
    """An ASGI app that serves `model` with OpenAI's API. The caller still owns the model, and closes it.

    `name` is what clients call the model: by default its Hub id, or the last part of its folder's path.
    `keys` are the API keys, by default those in NXGRAPH_API_KEY.

    Without keys, the app answers only programs on this machine that call it by a loopback address or one of
    `allowed_hosts`. `allow_unauthenticated` lets in other machines, and any host name if none is listed.
    """
    access = Access(keys, allowed_hosts, boolean("allow_unauthenticated", allow_unauthenticated))
    require_tokenizer(model.tokenizer, "it has no text to serve")
    require_supported(model.generation_config, samples=True)  # or every request would fail alike
    service, created = Service(model, name, limits or Limits()), int(time.time())
    guarded = APIRouter(dependencies=[Depends(access.check)])

    def card(name: str) -> Json:
        parent = None if name == service.name else service.name
        standard = {"id": name, "object": "model", "created": created, "owned_by": "nxgraph"}
        return standard | {"parent": parent, "max_model_len": model.max_length}

    async def reply(endpoint: Endpoint, request: Request) -> Response:
        with service.places(1):  # The queue thus bounds the memory of bodies that are still arriving.
            return Reply(service, endpoint, await body.read(request, service.limits), request.state.caller)

    @guarded.get("/v1/models")
    async def models() -> Response:
        return JSONResponse({"object": "list", "data": list(map(card, service.names))})

    @guarded.get("/v1/models/{name:path}")
    async def one_model(name: str) -> Response:
        return JSONResponse(card(service.find(name)))

    @guarded.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await reply(ChatJob, request)

    @guarded.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await reply(CompletionJob, request)

    @guarded.get("/metrics")
    def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    app = FastAPI(
        title=service.name,
        openapi_url=None,  # FastAPI's documentation pages load scripts from other sites.
        telemetry={"logs": False, "tracing": False, "metrics": False, "auto_configure": False},
        redirect_slashes=False,
        exception_handlers={HTTPException: routing_error},
    )

    @app.get("/health")
    async def health() -> Response:
        if model.engine.closed:
            raise ApiError("the model is closed", status=503)
        return JSONResponse({"status": "ok"})

    app.include_router(guarded)
    app.add_middleware(ErrorMiddleware, lambda status: service.metrics.responses.labels(status).inc())
    return app
