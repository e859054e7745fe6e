"""The fast path: transformers' ordinary settings on the engine's own loop and in-graph sampler."""

import dataclasses
import itertools
import queue
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from transformers.generation import logits_process, stopping_criteria

from nxgraph.engine.request import Request, SamplingParams
from nxgraph.integrations.transformers.source import LoadedModel
from nxgraph.integrations.transformers.stepping import unpadded

_IN_GRAPH = (
    logits_process.RepetitionPenaltyLogitsProcessor,
    logits_process.MinLengthLogitsProcessor,
    logits_process.MinNewTokensLengthLogitsProcessor,
    logits_process.SuppressTokensLogitsProcessor,
    logits_process.TemperatureLogitsWarper,
    logits_process.TopKLogitsWarper,
    logits_process.TopPLogitsWarper,
    logits_process.MinPLogitsWarper,
    stopping_criteria.MaxLengthCriteria,
    stopping_criteria.EosTokenCriteria,
)


def covers(config: Any, stages: Iterable[object]) -> bool:
    """`stages` are the processors and criteria that transformers made of `config`.

    Judging by them, not by the names in `config`, sends a setting that is new to us to the slow path.
    """
    wants_scores = config.return_dict_in_generate and (config.output_scores or config.output_logits)
    return not wants_scores and all(type(stage) in _IN_GRAPH for stage in stages)


def _settings(config: Any, columns: int) -> SamplingParams:
    eos = config._eos_token_tensor
    greedy = SamplingParams(
        max_new_tokens=config.max_length - columns,
        min_new_tokens=max(0, (config.min_length or 0) - columns),
        repetition_penalty=config.repetition_penalty or 1,
        eos=() if eos is None else tuple(token for token in eos.tolist() if token >= 0),
        banned=()
        if config.suppress_tokens is None
        else tuple(int(token) for token in config.suppress_tokens if token >= 0),
    )
    if not config.do_sample:
        return greedy
    return dataclasses.replace(
        greedy,
        temperature=config.temperature or 1,
        top_k=config.top_k or 0,
        top_p=1 if config.top_p is None else min(config.top_p, 1),
        min_p=config.min_p or 0,
    )


def _token_stream(request: Request) -> Iterator[int]:
    """The request's tokens as they are generated. Call this before the request is submitted."""
    tokens: queue.SimpleQueue[int | None] = queue.SimpleQueue()
    request.watch = lambda token: bool(tokens.put(token))  # type: ignore[func-returns-value]
    request.done.add_done_callback(lambda _: tokens.put(None))

    def read() -> Iterator[int]:
        while (token := tokens.get()) is not None:
            yield token
        request.join()

    return read()


def sample(
    model: LoadedModel, ids: torch.Tensor, mask: torch.Tensor | None, config: Any, streamer: Any
) -> torch.Tensor:
    """`ids` and the new tokens. Rows that end early are padded."""
    settings = _settings(config, ids.shape[1])
    pad = None if config._pad_token_tensor is None else int(config._pad_token_tensor)
    # From torch's generator, so that `torch.manual_seed` repeats a sample.
    keys = torch.randint(2**63 - 1, (len(ids),)).tolist() if config.do_sample else [0] * len(ids)
    requests = [
        Request(model.encode(tokens), dataclasses.replace(settings, key=key))
        for tokens, key in zip(unpadded(ids, mask), keys, strict=True)
    ]
    streams = [] if streamer is None else [_token_stream(request) for request in requests]
    with model.engine.running(requests):
        for column in itertools.zip_longest(*streams, fillvalue=pad):
            streamer.put(torch.tensor(column))
        for request in requests:
            request.join()
    if streamer is not None:
        streamer.end()
    columns = list(itertools.zip_longest(*[request.new_tokens for request in requests], fillvalue=pad))
    return torch.cat([ids, torch.tensor(columns, device=ids.device).T], 1)
