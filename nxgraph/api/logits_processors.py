"""Logits processors in numpy, for requests with a setting that the in-graph sampler lacks.

A processor takes the tokens so far and the next token's logits, which it may change in place. None but the
user's own keeps state, so a draft model can share the others.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nxgraph.engine.host_sampling import UserProcessor
from nxgraph.engine.request import Processor, SamplingParams
from nxgraph.graph.dtypes import Array
from nxgraph.nn.sampler import likeliest, log_softmax

Ids: TypeAlias = Sequence[int] | Array
# The length of a prefix, then the prefix, then the token that follows it.
_Biases: TypeAlias = dict[int, dict[tuple[int, ...], dict[int, float]]]
_TOP_H_CANDIDATES = 100


class HostSettings(NamedTuple):
    """The checked settings of a call that only processors apply."""

    logit_bias: Mapping[int, float]
    frequency_penalty: float
    presence_penalty: float
    logits_processor: Callable[[list[int], Array], Any] | None
    is_constrained: bool


def build(
    params: SamplingParams, host: HostSettings, read: Callable[[str], Any], prompt_length: int
) -> tuple[Processor, ...]:
    """The processors from the model's logits to those that are sampled.

    They are in transformers' order, and those that it lacks are where vLLM has them.

    `read` gives a value of the generation config. The result is empty if the in-graph sampler can do it all.
    """
    processors: list[Processor] = []
    in_graph: list[Processor] = []

    def add(function: Callable[..., Array], *arguments: Any, host_only: bool = True) -> None:
        processors.append(partial(function, *arguments))
        if not host_only:
            in_graph.append(processors[-1])

    eos = tuple(read("eos_token_id") or ())
    if host.logit_bias:
        add(_add, np.array(list(host.logit_bias)), np.array(list(host.logit_bias.values()), np.float32))
    if host.logits_processor is not None:
        processors.append(UserProcessor(host.logits_processor))
    if biases := read("sequence_bias"):
        add(_bias, _by_prefix({tuple(ids): bias for ids, bias in biases}))
    if (penalty := read("encoder_repetition_penalty")) not in (None, 1):
        add(_penalize, 1 / penalty, prompt_length)
    if params.repetition_penalty != 1:
        add(_penalize, params.repetition_penalty, None, host_only=False)
    if host.frequency_penalty or host.presence_penalty:
        add(_penalize_counts, host.frequency_penalty, host.presence_penalty, prompt_length)
    if size := read("no_repeat_ngram_size"):
        add(_ban_ngrams, size, None)
    if size := read("encoder_no_repeat_ngram_size"):
        add(_ban_ngrams, size, prompt_length)
    if words := read("bad_words_ids"):
        banned = {tuple(ids): -np.inf for ids in words if len(ids) > 1 or ids[0] not in eos}
        add(_bias, _by_prefix(banned))
    if params.min_new_tokens:
        ignored = tuple(set(eos) - {*params.eos, *params.banned})  # The graph knows only those that stop.
        add(_ban, params.eos + ignored, range(prompt_length + params.min_new_tokens), host_only=bool(ignored))
    may_force = not host.is_constrained
    if forces_bos := may_force and (bos := read("forced_bos_token_id")) is not None and prompt_length == 1:
        add(_force, [bos], 1)
    if may_force and (ids := read("forced_eos_token_id")):
        add(_force, ids, prompt_length + params.max_new_tokens - 1)
    if decay := read("exponential_decay_length_penalty"):
        add(_favour_eos, eos, prompt_length + decay[0], decay[1])
    if params.banned:
        add(_ban, params.banned, None, host_only=False)
    if ids := read("begin_suppress_tokens"):
        add(_ban, ids, [prompt_length + forces_bos])
    if params.temperature:
        add(_temperature, params.temperature, host_only=False)
        if share := read("top_h"):
            add(_top_h, share)
        if params.top_k:
            add(_top_k, params.top_k, host_only=False)
        if params.top_p < 1:
            add(_top_p, params.top_p, host_only=False)
        if params.min_p:
            add(_min_p, params.min_p, host_only=False)
        for name, function in (("typical_p", _typical), ("epsilon_cutoff", _epsilon), ("eta_cutoff", _eta)):
            if (value := read(name)) not in (None, 0, 1):
                add(function, value)
    return () if processors == in_graph else tuple(processors)


def _within(ids: Ids, logits: Array) -> Array:
    """Leaves out the ids that the model has no logit for."""
    found = np.asarray(ids)
    within: Array = found[found < len(logits)].astype(np.intp)
    return within


def _add(ids: Array, biases: Array, _: Array, logits: Array) -> Array:
    within = ids < len(logits)
    logits[ids[within]] += biases[within]
    return logits


def _by_prefix(biases: Mapping[tuple[int, ...], float]) -> _Biases:
    table: _Biases = {}
    for ids, bias in biases.items():
        table.setdefault(len(ids) - 1, {}).setdefault(ids[:-1], {})[ids[-1]] = bias
    return table


def _bias(biases: _Biases, tokens: Array, logits: Array) -> Array:
    """Adds each bias to the last token of its sequence, if the others came just before."""
    for length, by_prefix in biases.items():
        if found := by_prefix.get(tuple(tokens[-length:].tolist()) if length else ()):
            ids = _within(list(found), logits)
            logits[ids] += np.array([found[token] for token in ids.tolist()], np.float32)
    return logits


def _penalize(penalty: float, end: int | None, tokens: Array, logits: Array) -> Array:
    seen = _within(tokens[:end], logits)
    logits[seen] = np.where(logits[seen] < 0, logits[seen] * penalty, logits[seen] / penalty)
    return logits


def _penalize_counts(frequency: float, presence: float, start: int, tokens: Array, logits: Array) -> Array:
    new = _within(tokens[start:], logits)
    logits[new] -= frequency * np.bincount(new)[new] + presence  # A repeated index is written only once.
    return logits


def _ban_ngrams(size: int, end: int | None, tokens: Array, logits: Array) -> Array:
    """Bans each token that would repeat an n-gram of `tokens[:end]`."""
    if len(tokens[:end]) >= size:
        ngrams = np.lib.stride_tricks.sliding_window_view(tokens[:end], size)
        repeats = (ngrams[:, :-1] == tokens[len(tokens) - size + 1 :]).all(1)
        logits[_within(ngrams[repeats, -1], logits)] = -np.inf
    return logits


def _ban(ids: Ids, positions: Sequence[int] | None, tokens: Array, logits: Array) -> Array:
    if positions is None or len(tokens) in positions:
        logits[_within(ids, logits)] = -np.inf
    return logits


def _force(ids: Ids, position: int, tokens: Array, logits: Array) -> Array:
    if len(tokens) == position:
        logits[:] = -np.inf
        logits[_within(ids, logits)] = 0
    return logits


def _favour_eos(eos: Ids, start: int, factor: float, tokens: Array, logits: Array) -> Array:
    if len(tokens) > start:
        ids = _within(eos, logits)
        ids = ids[np.isfinite(logits[ids])]
        growth = np.power(factor, len(tokens) - start) - 1
        logits[ids] += np.nan_to_num(np.abs(logits[ids]) * growth).clip(max=1e38)
    return logits


def _temperature(temperature: float, _: Array, logits: Array) -> Array:
    scaled: Array = (logits.astype(np.float64) - logits.max()) / temperature
    return scaled.astype(np.float32)  # numpy's exp is several times quicker in float32.


def _keep(wanted: Array, logits: Array) -> Array:
    return np.where(wanted, logits, -np.inf)


def _keep_only(ids: Array, logits: Array) -> Array:
    kept = np.full_like(logits, -np.inf)
    kept[ids] = logits[ids]
    return kept


def _entropies(logprobs: Array) -> Array:
    """Each token's share of the entropy."""
    entropies: Array = np.where(np.isfinite(logprobs), -logprobs, 0) * np.exp(logprobs)
    return entropies


def _last_needed(mass: float, logits: Array) -> int:
    """The index of the token with which these logits, taken in order, reach this probability."""
    totals = np.exp(logits - logits.max()).cumsum(dtype=np.float64)
    return int(np.searchsorted(totals, mass * totals[-1]))


def _top_h(share: float, _: Array, logits: Array) -> Array:
    order = likeliest(logits, _TOP_H_CANDIDATES)
    entropy = _entropies(log_softmax(logits[order])).cumsum()
    count = max(1, (entropy <= share * entropy[-1]).sum())
    return _keep_only(order[:count], logits)


def _top_k(count: int, _: Array, logits: Array) -> Array:
    last = -min(count, len(logits))
    return _keep(logits >= np.partition(logits, last)[last], logits)


def _top_p(mass: float, _: Array, logits: Array) -> Array:
    weights = np.exp(logits - logits.max())
    total = weights.sum(dtype=np.float64)
    # The tokens below the last floor have less than `1 - mass` in all. The first floor usually has enough.
    for share in (0.01, 0.001, 0.0001, 1 / len(logits)):
        ids = np.flatnonzero(weights >= min(1, float((1 - mass) * total * share)))
        if weights[ids].sum(dtype=np.float64) >= mass * total:
            break
    descending = -np.sort(-logits[ids])
    totals = np.exp(descending - descending[0]).cumsum(dtype=np.float64)
    ids = ids[logits[ids] >= descending[min(np.searchsorted(totals, mass * total), len(ids) - 1)]]
    return _keep_only(ids, logits)


def _min_p(share: float, _: Array, logits: Array) -> Array:
    return _keep(np.exp(logits - logits.max()) >= share, logits)


def _typical(mass: float, _: Array, logits: Array) -> Array:
    logprobs = log_softmax(logits)
    ranks, allowed = np.abs(logprobs + _entropies(logprobs).sum()), np.flatnonzero(logits != -np.inf)
    order = allowed[np.argsort(ranks[allowed])]
    return _keep(ranks <= ranks[order[_last_needed(mass, logits[order])]], logits)


def _epsilon(least: float, _: Array, logits: Array) -> Array:
    return _keep((np.exp(log_softmax(logits)) >= least) | (logits == logits.max()), logits)


def _eta(cutoff: float, tokens: Array, logits: Array) -> Array:
    entropy = _entropies(log_softmax(logits)).sum()
    return _epsilon(min(cutoff, cutoff**0.5 * np.exp(-entropy)), tokens, logits)
