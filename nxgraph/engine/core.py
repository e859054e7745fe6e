"""The engine's loop: schedule a batch, run it, and update the scheduler with its output."""

import time
import traceback
from collections import deque
from collections.abc import Callable

from nxgraph.backends.protocol import PoolMemory
from nxgraph.engine.cache.manager import KVCacheManager
from nxgraph.engine.scheduler import Drafter, Scheduler
from nxgraph.nn.state import SNAPSHOTS
from nxgraph.programs.batch import Batch, PoolSizes, StepOutput
from nxgraph.programs.programs import Programs
from nxgraph.runner import MissingProgram, Runner

# The pools' initial size in host memory. Idle pages stay within it, and only running requests raise it.
# A growing pool starts smaller, because all of it is resident.
_FIRST_BYTES = {PoolMemory.LAZY: 2**29, PoolMemory.GROWING: 2**26}
_FIRST_SLOTS = 16  # However large the states are, this many keep the snapshots of a few chats.


def _first_sizes(programs: Programs, size: int) -> PoolSizes:
    """Pages of this many bytes, and slots of as many again."""
    sizes = dict(programs.sizes_for(max(1, programs.tokens_within(size + programs.cache_bytes(0)))))
    if SNAPSHOTS in sizes:
        sizes[SNAPSHOTS] = max(_FIRST_SLOTS, size // (programs.pools.slot_bytes * programs.model.tp))
    return sizes


def _fitting(programs: Programs, memory: int, requested: int) -> tuple[PoolSizes, int]:
    """The pools that fit in memory, and their tokens. If it is short, slots get half of what is spare."""
    slot_bytes, more = programs.pools.slot_bytes * programs.model.tp, 0
    if slot_bytes:
        spare = memory - max(requested, programs.cache_bytes(1))
        share = max(0, spare // 2, memory - programs.cache_bytes(programs.limits.kv_tokens))
        more = min(share // slot_bytes, programs.pool_sizes[SNAPSHOTS] - programs.sizes_for(0)[SNAPSHOTS])
    tokens = max(1, programs.tokens_within(memory - more * slot_bytes))
    sizes = dict(programs.sizes_for(tokens))
    if more:
        sizes[SNAPSHOTS] += more
    return sizes, tokens


class EngineCore:
    """A scheduler and its runner. It is not thread-safe. The cache keeps within `memory` bytes."""

    def __init__(
        self,
        runner: Runner,
        drafter: Drafter | None = None,
        *,
        reuse: bool = True,
        memory: int | None = None,
        requested: int = 0,
    ) -> None:
        """`requested` of the `memory` are for the tokens that the user asked for."""
        programs = runner.programs
        limits, capacity = programs.pool_sizes, programs.limits.kv_tokens
        if memory is not None:
            limits, capacity = _fitting(programs, memory, requested)
        sizes = limits
        if first := _FIRST_BYTES.get(programs.platform.pool_memory):
            sizes = _first_sizes(programs, first)
        model = programs.model
        cache = KVCacheManager(programs.pools.page_size, sizes, limits, model.cache_spec.rope, reuse=reuse)
        self.scheduler = Scheduler(cache, programs.buckets, model.vocab_size, model.manifest.dtype, drafter)
        self.runner, self.max_length = runner, min(programs.limits.max_length, capacity)
        self.on_step: Callable[[Batch], object] | None = None  # It sees each batch before it runs.
        self._runs_ahead = not programs.platform.on_host  # The CPU's programs run on the calling thread.
        self._launched: deque[tuple[Batch, float, Callable[[], StepOutput]]] = deque()
        runner.resize(cache.pool_sizes())

    def step(self) -> None:
        """Finish one step. On a device, the next decode step is launched before the host waits for it."""
        try:
            if not self._launched:
                self._launch(self.scheduler.schedule())
            if self._launched:
                if self._runs_ahead:
                    self._launch(self.scheduler.schedule_ahead())
                self._finish(*self._launched.popleft())
        except BaseException as error:  # A Rust library's panic is no Exception, and callers must hear of it.
            traceback.clear_frames(error.__traceback__)  # A kept error would keep the pools alive.
            # The pools were given to the program that failed, so nothing in them can be trusted.
            self.scheduler.reset(error)
            self.runner.discard_pools()
            self._launched.clear()

    def _launch(self, batch: Batch | None) -> None:
        if batch:
            if self.on_step:
                self.on_step(batch)
            try:
                self._launched.append((batch, time.perf_counter(), self.runner.launch(batch)))
            except MissingProgram as missing:
                self.scheduler.refuse_taps(missing.__cause__)

    def _finish(self, batch: Batch, start: float, wait: Callable[[], StepOutput]) -> None:
        output = wait()
        if self.scheduler.drafter:
            self.scheduler.drafter.timed(batch, time.perf_counter() - start)
        self.scheduler.update(output)

    def close(self) -> None:
        self.scheduler.close()
        self._launched.clear()
        self.runner.close()
