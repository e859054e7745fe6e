"""Choosing a token on the host, for a request that has logits processors."""

import numpy as np

from nxgraph.engine.request import Request
from nxgraph.errors import Error
from nxgraph.graph.dtypes import Array
from nxgraph.nn.sampler import block_size


def choose(request: Request, logits: Array) -> int:
    """The request's next token. It uses the same draws as the in-graph sampler, in the same way."""
    tokens, logits = np.array(request.tokens), np.array(logits, np.float32)
    with np.errstate(all="ignore"):
        for process in request.params.processors:
            logits = process(tokens, logits)
            if not np.isfinite(logits.max()):
                raise Error(f"the generation settings allow no token at position {len(tokens)}")
    if not request.params.temperature:
        return int(logits.argmax())
    size = block_size(len(logits))
    draws = request.noise(len(tokens), len(logits))
    blocks = np.pad(np.exp(logits - logits.max()), (0, size * size - len(logits))).reshape(size, size)
    block = (blocks.sum(1) / draws[:size]).argmax()
    return int(block * size + (blocks[block] / draws[size:]).argmax())
