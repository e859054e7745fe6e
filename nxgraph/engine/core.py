"""The engine's loop: schedule a batch, run it, and update the scheduler with its output."""

import time
import traceback
from collections.abc import Callable

from nxgraph.backends.protocol import PoolMemory
from nxgraph.engine.cache.manager import KVCacheManager
from nxgraph.engine.scheduler import Drafter, Scheduler
from nxgraph.nn.state import SNAPSHOTS
from nxgraph.programs.batch import Batch
from nxgraph.runner import Runner

# The pools' initial size in host memory. Idle pages stay within it, and only running requests raise it.
# A growing pool starts smaller, because all of it is resident.
_FIRST_BYTES = {PoolMemory.LAZY: 2**29, PoolMemory.GROWING: 2**26}
_FIRST_SLOTS = 8  # Recurrent states get as much again, and at least this many slots.


class EngineCore:
    """A scheduler and its runner. It is not thread-safe. The cache keeps within `memory` bytes."""

    def __init__(
        self, runner: Runner, drafter: Drafter | None = None, *, reuse: bool = True, memory: int | None = None
    ) -> None:
        programs = runner.programs
        capacity = programs.limits.kv_tokens if memory is None else max(1, programs.tokens_within(memory))
        first = _FIRST_BYTES.get(programs.platform.pool_memory)
        initial = capacity if first is None else max(1, programs.tokens_within(first))
        sizes, limits = programs.sizes_for(initial), programs.sizes_for(capacity)
        if first and (slot_bytes := programs.pools.slot_bytes * programs.model.tp):
            sizes = {**sizes, SNAPSHOTS: max(_FIRST_SLOTS, first // slot_bytes)}
        model = programs.model
        cache = KVCacheManager(programs.pools.page_size, sizes, limits, model.cache_spec.rope, reuse=reuse)
        self.scheduler = Scheduler(cache, programs.buckets, model.vocab_size, model.manifest.dtype, drafter)
        self.runner, self.max_length = runner, min(programs.limits.max_length, capacity)
        self.on_step: Callable[[Batch], object] | None = None  # It sees each batch before it runs.
        runner.resize(cache.pool_sizes())

    def step(self) -> None:
        try:
            if batch := self.scheduler.schedule():
                if self.on_step:
                    self.on_step(batch)
                start = time.perf_counter()
                output = self.runner.run(batch)
                if self.scheduler.drafter:
                    self.scheduler.drafter.timed(batch, time.perf_counter() - start)
                self.scheduler.update(output)
        except BaseException as error:  # A Rust library's panic is no Exception, and callers must hear of it.
            traceback.clear_frames(error.__traceback__)  # A kept error would keep the pools alive.
            # The pools were given to the program that failed, so nothing in them can be trusted.
            self.scheduler.reset(error)
            self.runner.discard_pools()

    def close(self) -> None:
        self.scheduler.close()
        self.runner.close()
