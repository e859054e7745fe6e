"""Failures in OpenAI's shape, and a log of them that holds no prompt."""

import contextlib
import logging
import traceback
from collections.abc import Callable, Mapping
from typing import Any

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

logger = logging.getLogger("nxgraph.server")
_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    """An error for the client. `param` names the field at fault."""

    def __init__(
        self,
        message: str,
        param: str | None = None,
        *,
        status: int = 400,
        code: str | None = None,
        headers: Mapping[str, str] | None = None,
    ) -> None:
        super().__init__(message)
        self.param, self.status, self.code, self.headers = param, status, code, headers

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def for_client(error: BaseException) -> ApiError:
    """What to tell the client about an error, which then loses its traceback."""
    try:
        return _explained(error)
    finally:
        _release(error)


def _explained(error: BaseException) -> ApiError:
    """An unexpected error is logged without its message, as that may be private."""
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ApiError):
        return error
    if isinstance(error, ClientDisconnect):
        return ApiError("the client left", status=499)
    frames = "".join(traceback.format_tb(error.__traceback__))
    logger.error("A request failed with %s:\n%s", type(error).__name__, frames.rstrip())
    return ApiError("the server failed: its log says where", status=500)


def _release(error: BaseException | None) -> None:
    """Drop the tracebacks. Task groups and futures put them in cycles, which would keep a request alive."""
    if error and error.__traceback__:
        traceback.clear_frames(error.__traceback__)
        error.__traceback__ = None
        for other in (error.__context__, *getattr(error, "exceptions", ())):
            _release(other)


async def routing_error(request: Request, error: Exception) -> JSONResponse:
    """The response to an unknown path or method."""
    assert isinstance(error, HTTPException)
    return ApiError(error.detail, status=error.status_code, headers=error.headers).response()


class ErrorMiddleware:
    """Answers every exception here, since the HTTP server would log its message.

    `on_response` gets the status of each response.
    """

    def __init__(self, app: ASGIApp, on_response: Callable[[int], object]) -> None:
        self._app, self._on_response = app, on_response

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        has_begun = False

        async def watched(message: Message) -> None:
            nonlocal has_begun
            if not has_begun:
                has_begun = True
                self._on_response(message["status"])
            await send(message)

        try:
            await self._app(scope, receive, watched)
        except Exception as error:
            failure = for_client(error)
            if not has_begun:
                with contextlib.suppress(OSError):
                    await failure.response()(scope, receive, watched)
