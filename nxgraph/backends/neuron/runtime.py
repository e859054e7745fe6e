"""The process's one Neuron runtime, which its models share. It runs while any of them is open."""

import os
import socket
import threading
from ctypes import c_uint32, sizeof
from typing import ClassVar

from nxgraph.backends.neuron import hardware, nrt
from nxgraph.backends.neuron.memory import Footprint
from nxgraph.errors import Error
from nxgraph.util.forking import ForkGuard

guard = ForkGuard("the Neuron runtime")
_lock = threading.RLock()  # It is reentrant, as the garbage collector may call `leave` at any point.


def _free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Runtime:
    _current: ClassVar["Runtime | None"] = None

    @staticmethod
    def join(user: object) -> "Runtime":
        guard.check()
        # Built before taking the lock, as an allocation may garbage-collect the runtime's last user.
        no_cores = (range(0), 0)
        with _lock:
            runtime = Runtime._current or Runtime()
            runtime._users[user] = no_cores
            Runtime._current = runtime
            return runtime

    def __init__(self) -> None:
        self.nrt = nrt.library()
        # Ranks that took two models' steps in different orders would wait for each other for ever.
        self.collective_lock = threading.Lock()
        self.failure: str | None = None
        self._users: dict[object, tuple[range, int]] = {}  # each user's cores, and its bytes per core
        self._world_size = 1
        # The timeout is what frees the other ranks when one fails, and AWS's pages disagree on its default.
        defaults = {"NEURON_RT_ROOT_COMM_ID": _free_address(), "NEURON_RT_EXEC_TIMEOUT": "60"}
        self._defaults = {name: value for name, value in defaults.items() if name not in os.environ}
        os.environ.update(self._defaults)
        self._started = False
        try:
            self.nrt.nrt_init(nrt.NO_FRAMEWORK, b"", b"")
            self._started = True
            info, cores = nrt.InstanceInfo(), c_uint32()
            self.nrt.nrt_get_instance_info(info, sizeof(info))
            self.nrt.nrt_get_visible_vnc_count(cores)
            self.instance = hardware.reported(info.family, cores.value)
        except BaseException:
            self._stop()
            raise

    def _stop(self) -> None:
        Runtime._current = None
        if self._started:
            self.nrt.nrt_close()
        for name in self._defaults:
            os.environ.pop(name, None)

    def leave(self, user: object) -> None:
        with _lock:
            del self._users[user]
            if not self._users:
                self._stop()

    def require_healthy(self) -> None:
        if self.failure:
            raise Error(
                f"the Neuron runtime must restart after an earlier fault ({self.failure}): "
                "close every model, then load again"
            )

    def reserve(self, user: object, tp: int, footprint: Footprint) -> range:
        """Choose the cores: the emptiest for tp=1, or else the first `tp`, which share a communicator."""
        with _lock:
            self.require_healthy()
            if tp > 1 and self._world_size not in (1, tp):
                raise Error(
                    f"this process's cores are joined for tp={self._world_size}, so tp={tp} cannot run "
                    f"beside them: use tp={self._world_size} or tp=1, or close every model first"
                )
            taken, count = list(self._users.values()), self.instance.cores
            used = [sum(size for cores, size in taken if core in cores) for core in range(count)]
            first = 0 if tp > 1 else min(reversed(range(count)), key=used.__getitem__)
            footprint.require_fit(self.instance, max(used[first : first + tp]))
            chosen = range(first, first + tp)
            self._users[user] = (chosen, footprint.total)
            self._world_size = max(self._world_size, tp)
            return chosen
