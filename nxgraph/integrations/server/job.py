"""What an endpoint makes of a request."""

import abc
import math
import time
import uuid
from collections.abc import AsyncIterator
from typing import Any, ClassVar, TypeAlias

from nxgraph.api.completion import Completion
from nxgraph.api.generation import Generation
from nxgraph.integrations.server.fields import SharedFields

Json: TypeAlias = dict[str, Any]


def finite(logprob: float) -> float:
    """JSON has no infinity, so an impossible token gets the number that OpenAI gives it."""
    return logprob if math.isfinite(logprob) else -9999.0


class Job(abc.ABC):
    """A request's prompts and settings, and the form of its choices."""

    id_prefix: ClassVar[str]
    object: ClassVar[str]
    chunk_object: ClassVar[str]
    prompt_field: ClassVar[str]

    def __init__(self, fields: SharedFields, prompts: list[Any], settings: Json) -> None:
        self.fields, self.prompts, self.settings = fields, prompts, settings
        self.num_choices = len(prompts) * fields.n
        self.id, self.created = f"{self.id_prefix}-{uuid.uuid4().hex}", int(time.time())

    @abc.abstractmethod
    def choice(self, index: int, generation: Generation, completion: Completion) -> Json:
        """A choice of a response that is not streamed."""

    @abc.abstractmethod
    def chunks(self, index: int, generation: Generation) -> AsyncIterator[Json]:
        """The parts of a streamed choice. They add up to `choice`."""
