"""What the adapter uses of an `nx.Model`. A model imports the adapter, so the adapter must not import it."""

from typing import Any, Protocol

from nxgraph.engine.engine import Engine


class LoadedModel(Protocol):
    name: str
    config: Any
    generation_config: dict[str, Any]
    tokenizer: Any
    vocab_size: int
    max_length: int
    engine: Engine

    def encode(self, prompt: list[int]) -> list[int]: ...
