"""What an endpoint makes of a request."""

import abc
import re
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, ClassVar, TypeAlias

from nxgraph.api.generation import Generation
from nxgraph.integrations.server.errors import ApiError
from nxgraph.integrations.server.fields import SharedFields

Json: TypeAlias = dict[str, Any]


class Job(abc.ABC):
    """A request's prompts, its keywords of `submit`, and the form of its choices."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_field: ClassVar[str]

    def __init__(self, fields: SharedFields, prompts: list[Any], caller: str) -> None:
        self.fields, self.prompts, self.settings = fields, prompts, fields.settings(caller)
        self.num_choices = len(prompts) * fields.n
        self.id, self.created = f"{self.id_prefix}-{uuid.uuid4().hex}", int(time.time())
        self.constrained_by: str | None = None
        self._field_of = {"max_new_tokens": "max_tokens", "min_new_tokens": "min_tokens"}
        for name in ("json_schema", "regex", "choices", "grammar"):
            if (value := getattr(fields, name)) is not None:
                self.constrain(name, name, value)
        if (schema := fields.response_format.constraint()) is not None:
            self.constrain("response_format", "json_schema", schema)

    def constrain(self, field: str, setting: str, value: Any) -> None:
        if self.constrained_by:
            raise ApiError(f"{self.constrained_by} and {field} cannot be used together", field)
        self.constrained_by = self._field_of[setting] = field
        self.settings[setting] = value

    def refusal(self, message: str) -> ApiError:
        """The library's refusal, with the request's names for settings. Its first words name the cause."""
        if setting := next((word for word in re.findall(r"\w+", message)[:4] if word in self.settings), None):
            for name, field in self._field_of.items():
                message = message.replace(name, field, 1)
            return ApiError(message, self._field_of.get(setting, setting))
        if re.match(r"the prompt has \d", message):
            return ApiError(message, self.prompt_field, code="context_length_exceeded")
        return ApiError(message, "tools" if "would drop tool" in message else self.prompt_field)

    @abc.abstractmethod
    def choice(self, index: int, generation: Generation) -> Json:
        """The choice of a generation that has ended."""

    @abc.abstractmethod
    def chunks(self, index: int, generation: Generation) -> AsyncIterator[Json]:
        """The parts of a streamed choice. They add up to `choice`."""
