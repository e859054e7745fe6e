"""The fields that both endpoints have, and the settings of `generate` that they stand for."""

import hashlib
import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, field_validator

from nxgraph.integrations.server.body import Fields
from nxgraph.integrations.server.errors import ApiError
from nxgraph.integrations.server.limits import MAX_LOGPROBS, MAX_STOP_LENGTH, MAX_STOPS

Count = Annotated[int, Field(ge=0)]
Alternatives = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Probability = Annotated[float, Field(ge=0, le=1)]
Stops = Annotated[
    list[Annotated[str, Field(min_length=1, max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]
_SAME_NAME = (
    *("temperature", "top_p", "top_k", "min_p", "stop", "stop_token_ids", "ignore_eos"),
    *("frequency_penalty", "presence_penalty", "repetition_penalty", "logit_bias"),
)


class StreamOptions(Fields):
    only: ClassVar = {"include_obfuscation": False, "continuous_usage_stats": False}
    include_usage: bool = False


class JsonSchema(Fields):
    harmless = ("name", "description", "strict")  # A schema is always enforced.
    schema_: dict[str, Any] = Field({}, alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def constraint(self) -> dict[str, Any] | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ApiError('a json_schema and the type "json_schema" go together', "response_format")
        if self.json_schema:
            return self.json_schema.schema_
        return {"type": "object"} if self.type == "json_object" else None


class SharedFields(Fields):
    model: str | None = None
    n: int = Field(1, ge=1)
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    max_tokens: Count | None = None
    temperature: float | None = Field(None, ge=0)
    top_p: Probability | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: dict[int, float] | None = None
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Stops | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    # OpenAI does not have the rest.
    min_tokens: Count | None = None
    top_k: int | None = Field(None, ge=-1)
    min_p: Probability | None = None
    repetition_penalty: float | None = Field(None, gt=0)
    stop_token_ids: list[Count] | None = Field(None, fail_fast=True)
    ignore_eos: bool | None = None
    cache_salt: str | None = None
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choices: list[str] | None = Field(None, fail_fast=True)
    grammar: str | None = None

    @field_validator("logit_bias", mode="plain")
    @classmethod
    def _biases(cls, given: Any) -> dict[int, float]:
        if not isinstance(given, dict) or not all(
            token.isdecimal() and type(bias) in (int, float) and abs(bias) <= 100
            for token, bias in given.items()
        ):
            raise ValueError("must map token ids to numbers from -100 to 100")
        return {int(token): bias for token, bias in given.items()}

    def settings(self, caller: str) -> dict[str, Any]:
        """The keywords of `submit` but for lengths and constraints. `caller` stands for the API key."""
        settings = {name: getattr(self, name) for name in _SAME_NAME} | {"min_new_tokens": self.min_tokens}
        if self.top_k == -1:  # vLLM's way to turn it off
            settings["top_k"] = 0
        if self.seed is not None:
            settings["seed"] = self.seed % 2**64
        if caller or self.cache_salt is not None:
            settings["cache_salt"] = hashlib.sha256(
                json.dumps([caller, self.cache_salt]).encode()
            ).hexdigest()
        return {name: value for name, value in settings.items() if value is not None}
