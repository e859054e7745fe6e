"""From the bytes of a request to its checked fields."""

import asyncio
import json
from typing import Any, ClassVar, TypeVar

import pydantic
import pydantic_core
from starlette.requests import Request

from nxgraph.integrations.server.errors import ApiError
from nxgraph.integrations.server.limits import Limits


class Fields(pydantic.BaseModel):
    """A JSON object in which null is the same as leaving a field out, and an unknown field is refused."""

    model_config = pydantic.ConfigDict(strict=True, allow_inf_nan=False, hide_input_in_errors=True)
    harmless: ClassVar[tuple[str, ...]] = ()  # fields that cannot change the output
    only: ClassVar[dict[str, Any]] = {}  # fields of which only this value is supported

    @pydantic.model_validator(mode="before")
    @classmethod
    def _known_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            raise ValueError("must be a JSON object")
        fields = {name: value for name, value in given.items() if value is not None}
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for name, value in fields.items():
            if name in cls.only:
                if value != cls.only[name]:
                    raise _field_error(name, f"only {json.dumps(cls.only[name])} is supported")
            elif name not in known and name not in cls.harmless:
                raise _field_error(name, "this server does not support this field")
        return fields


def _field_error(name: str, reason: str) -> pydantic_core.PydanticCustomError:
    return pydantic_core.PydanticCustomError("field", "{reason}", {"field": name[:80], "reason": reason})


F = TypeVar("F", bound=Fields)


async def read(request: Request, limits: Limits) -> bytes:
    """The body. FastAPI can limit its size too, but refuses in plain text."""
    # A web page can post other types without its browser asking the server first.
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != "application/json":
        raise ApiError("the Content-Type must be application/json", status=415)
    too_large = ApiError(f"the body is larger than the limit of {limits.max_body_bytes} bytes", status=413)
    length = request.headers.get("content-length", "")
    if length.isdecimal() and int(length) > limits.max_body_bytes:
        raise too_large
    body, chunks = bytearray(), request.stream()
    try:
        while chunk := await asyncio.wait_for(anext(chunks, b""), limits.client_timeout):
            body += chunk
            if len(body) > limits.max_body_bytes:
                raise too_large
    except TimeoutError:
        raise ApiError("the body did not arrive", status=408, headers={"Connection": "close"}) from None
    return bytes(body)


def parse_json(text: str) -> Any:
    """Unlike `json.loads`, this raises ValueError for NaN, lone surrogates and deep nesting."""
    return pydantic_core.from_json(text, allow_inf_nan=False, cache_strings=False)


def parse(kind: type[F], body: bytes) -> F:
    try:
        given = parse_json(body.decode(json.detect_encoding(body)))
    except ValueError as error:
        raise ApiError(f"the body is not valid JSON: {error}") from None
    try:
        return kind.model_validate(given)
    except pydantic.ValidationError as error:
        first = error.errors(include_input=False)[0]
    path = [*first["loc"], first["ctx"]["field"]] if first["type"] == "field" else first["loc"]
    param = "".join(f"[{part}]" if isinstance(part, int) else f".{part:.80}" for part in path)[1:] or None
    raise ApiError(f"{param or 'the body'}: {first['msg'].removeprefix('Value error, ')}", param)
