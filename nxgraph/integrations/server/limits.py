"""How much a client may ask of the server."""

import dataclasses

from nxgraph.util.validation import real_number, whole_number

MAX_LOGPROBS = 20
MAX_TOTAL_LOGPROBS = 2_000_000  # of a request with several choices. Each takes about 300 bytes.
MAX_STOPS, MAX_STOP_LENGTH = 16, 256
MAX_MESSAGES, MAX_TOOLS = 4096, 128


@dataclasses.dataclass(frozen=True)
class Limits:
    """The limits that depend on the machine and its users."""

    max_body_bytes: int = 4 << 20
    max_choices: int = 128  # of one request: `n` times its prompts
    max_queue: int = 512  # the choices of all requests, running or waiting
    client_timeout: float = 30  # the seconds that a client may go without sending its body or reading

    def __post_init__(self) -> None:
        for name in ("max_body_bytes", "max_choices", "max_queue"):
            whole_number(name, getattr(self, name), 1)
        real_number("client_timeout", self.client_timeout, 0.001, 86400)
