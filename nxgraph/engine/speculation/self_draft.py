"""The model drafts for itself, with 4-bit weights on its own KV cache, and by lookup where the text repeats.

A draft token is worth proposing if its chance of being kept is more than the tokens that the engine would
otherwise make in the time that it costs. Both sides of that comparison are measured while generating.
"""

import math
import time
from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field

from nxgraph.engine.batching import next_token_row
from nxgraph.engine.cache.manager import KVCacheManager
from nxgraph.engine.request import Request
from nxgraph.engine.scheduler import Drafter
from nxgraph.engine.speculation.estimates import Acceptance, Costs, margin_class
from nxgraph.engine.speculation.lookup import LONGEST_MATCH, Lookup
from nxgraph.programs.batch import Batch, Chunk
from nxgraph.runner import Runner

_PRIOR = 0.8  # the first guess of how often the 4-bit copy agrees with the model
# Making the copy and compiling the larger step take as long as dozens of steps. That is spent once an answer
# has this many tokens and room for this many more, or after this many steps in all.
_START_AFTER, _START_ROOM, _START_STEPS = 16, 64, 1000
_SHORT_CONTEXT = 512  # Up to this many tokens in all, the length hardly changes a step's time.


@dataclass
class _Draft:
    """One request's draft tokens, which follow its first `start` tokens."""

    request: Request
    room: int
    start: int
    tokens: list[int] = field(default_factory=list)
    kinds: list[tuple[Hashable, ...]] = field(default_factory=list)  # that each token counts towards
    chance: float = 1  # that all the tokens are accepted
    expected: float = 0  # accepted tokens

    @property
    def kind(self) -> Hashable:
        """The kind of the tokens that the 4-bit copy drafts for this request."""
        return "copy", round(2 * min(self.request.params.temperature, 4))

    def add(self, token: int, chance: float, *kinds: Hashable) -> None:
        self.tokens.append(token)
        self.kinds.append(kinds)
        self.chance *= chance
        self.expected += self.chance
        if token in self.request.params.eos:
            self.room = 0


class SelfDraft(Drafter):
    """With `always`, the copy drafts in every round, whether or not that pays."""

    def __init__(self, runner: Runner, cache: KVCacheManager, *, always: bool = False) -> None:
        self._runner, self._cache, self._always = runner, cache, always
        self._lookup, self._acceptance = Lookup(), Acceptance()
        self._all_costs: dict[tuple[int, int], Costs] = {}
        self._costs = Costs(0)  # of the round under way
        self._drafts: list[_Draft] = []
        self._times: list[float] = []  # of the steps that this round may become, by their tokens
        self._started = False

    def propose(self, room: dict[Request, int]) -> dict[Request, list[int]]:
        self._judge_last_round()
        # Drafts stay within the step's bucket. A fuller step is bound by arithmetic, and they would not pay.
        count, most = len(room), self._runner.programs.buckets.step(max(2, len(room)), 1).num_tokens
        self._drafts = []
        if not self._always and (count == most or not self._start(room)):
            return {}
        self._drafts = drafts = [_Draft(request, size, len(request.tokens)) for request, size in room.items()]
        key = count, max(sum([draft.start for draft in drafts]), _SHORT_CONTEXT - 1).bit_length()
        if not (costs := self._all_costs.get(key)) or costs.expired:
            costs = self._all_costs[key] = Costs(count)
        self._costs = costs
        if costs.known:
            self._times = costs.steps(most)
            has_copy = (self._always or 2 * count <= most) and self._prepare_copy()
            rate = self._rate(has_copy)
            others = [draft for draft in drafts if draft.room and not self._look_up(draft, rate)]
            while has_copy and (others := self._worth_a_step(others, rate)):
                self._draft_step(others)
        return {draft.request: draft.tokens for draft in drafts}

    def timed(self, batch: Batch, seconds: float) -> None:
        tokens = batch.num_tokens
        if len(batch.chunks) == len(self._drafts) and tokens == self._step_tokens():  # It held no prompt.
            self._costs.record(tokens, seconds)

    def forget(self, request: Request) -> None:
        self._lookup.forget(request)

    def close(self) -> None:
        self._lookup.close()
        self._drafts = []

    def _step_tokens(self) -> int:
        return sum([1 + len(draft.tokens) for draft in self._drafts])

    def _judge_last_round(self) -> None:
        self._acceptance.round += 1
        for draft in self._drafts:
            for token, chosen, kinds in zip(
                draft.tokens, draft.request.tokens[draft.start :], draft.kinds, strict=False
            ):
                for kind in kinds:
                    self._acceptance.record(kind, token == chosen)

    def _start(self, requests: Iterable[Request]) -> bool:
        self._started = (
            self._started
            or self._acceptance.round > _START_STEPS
            or any(
                len(r.tokens) - r.prompt_length >= _START_AFTER and r.budget >= _START_ROOM for r in requests
            )
        )
        return self._started

    def _prepare_copy(self) -> bool:
        """Whether the 4-bit copy is ready. If it is not, spend a step's time on it."""
        if not (weights := self._runner.draft_weights):
            return False
        deadline = time.perf_counter() + self._times[0]
        while weights.advance() and time.perf_counter() < deadline:
            continue
        return weights.ready

    def _chance(self, draft: _Draft) -> float:
        """The chance that the copy's next token for this draft is kept."""
        return draft.chance * self._acceptance.chance(draft.kind, _PRIOR)

    def _rate(self, has_copy: bool) -> float:
        """The tokens per second that a draft must beat: those of the best fixed number of draft steps."""
        count, times = len(self._drafts), self._times
        chance = sum(map(self._chance, self._drafts)) / count
        tokens, best = 0.0, 0.0
        for steps in range((len(times) - 1) // count if has_copy else 1):
            tokens += count * chance**steps
            best = max(best, tokens / (steps * self._costs.draft + times[count * (steps + 1)]))
        return best

    def _extra(self, more: int) -> float:
        """The time that `more` draft tokens add to the step, which is infinite if they may not join it."""
        tokens = self._step_tokens()
        if tokens + more > min(len(self._times) - 1, self._costs.most_tokens):
            return math.inf
        return self._times[tokens + more] - self._times[tokens]

    def _look_up(self, draft: _Draft, rate: float) -> bool:
        """Draft by lookup, unless that promises fewer than `rate` tokens per second."""
        matched, following = self._lookup.match(draft.request, draft.room)
        if not matched or self._always:
            return False
        seconds = self._times[0] / len(self._drafts)  # this request's part of the step
        for n, token in enumerate(following):
            length, extra = min(matched + n, LONGEST_MATCH), self._extra(1)
            chance = self._acceptance.chance(("lookup", length), 0.1 + 0.1 * length)
            if not draft.room or draft.chance * chance <= rate * extra:
                break
            draft.add(token, chance, ("lookup", length))
            seconds += extra
        if 1 + draft.expected < rate * seconds:
            draft.tokens, draft.kinds, draft.chance, draft.expected = [], [], 1, 0
        return bool(draft.tokens)

    def _worth_a_step(self, drafts: list[_Draft], rate: float) -> list[_Draft]:
        """The drafts that should gain a token from the copy, with pages for it, or none."""
        if not (drafts := [draft for draft in drafts if len(draft.tokens) < draft.room]):
            return []
        pays = sum(map(self._chance, drafts)) > rate * (self._costs.draft + self._extra(len(drafts)))
        if not pays and not (self._always and not drafts[0].tokens):
            return []
        return [
            draft
            for draft in drafts
            if (sequence := draft.request.sequence)
            and self._cache.reserve(sequence, draft.start + len(draft.tokens) + 1)
        ]

    def _draft_step(self, drafts: list[_Draft]) -> None:
        """Run the copy on each draft's last token. The model's own step then overwrites that state."""
        start, programs = time.perf_counter(), self._runner.programs
        chunks, rows = [], []
        for n, draft in enumerate(drafts):
            request, position = draft.request, draft.start + len(draft.tokens) - 1
            assert request.sequence
            last = (draft.tokens or request.tokens)[-1]
            tables, states = request.sequence.block_tables, request.sequence.states.slots
            chunks.append(
                Chunk([last], position, request.rope_length, tables, states, request.adapter, request.edits)
            )
            rows.append(next_token_row(request, n, draft.tokens, programs.model.vocab_size, logits=False))
        bucket = programs.buckets.step(len(drafts), 1 + max([chunk.start for chunk in chunks]))
        sizes, copies = self._cache.pool_sizes(), self._cache.take_copies()
        output = self._runner.run(Batch(bucket, chunks, rows, sizes, copies, draft=True))
        for draft, row, margin in zip(drafts, output.rows, output.margins, strict=False):
            if row.token < 0:  # The copy's logits are not finite.
                draft.room = 0
                continue
            index, prior = margin_class(margin)
            kind = (draft.kind, index)
            draft.add(row.token, self._acceptance.chance(kind, prior), kind, draft.kind)
        self._costs.record(0, time.perf_counter() - start)
