"""The process's one Neuron runtime, which its models share. It runs while any of them is open."""

import os
import socket
import threading
from ctypes import c_uint32, sizeof
from typing import ClassVar

from nxgraph.backends.neuron import hardware, nrt
from nxgraph.backends.neuron.memory import DoesNotFit, Footprint
from nxgraph.errors import Error
from nxgraph.util.forking import ForkGuard

guard = ForkGuard("the Neuron runtime")
_lock = threading.RLock()  # reentrant, as collecting a model leaves the runtime from anywhere


def _free_address() -> str:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{probe.getsockname()[1]}"


class Runtime:
    _current: ClassVar["Runtime | None"] = None

    @staticmethod
    def join(user: object) -> "Runtime":
        guard.check()
        nothing = (range(0), 0)  # made first, as an allocation may collect the runtime's last user
        with _lock:
            runtime = Runtime._current or Runtime()
            runtime._users[user] = nothing
            Runtime._current = runtime
            return runtime

    def __init__(self) -> None:
        self.nrt = nrt.library()
        # Ranks that took two models' steps in different orders would wait for each other for ever.
        self.collective = threading.Lock()
        self.failure: str | None = None
        self._users: dict[object, tuple[range, int]] = {}  # their cores, and the bytes they take on each
        self._world = 1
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

    def require_sound(self) -> None:
        if self.failure:
            raise Error(
                f"the Neuron runtime must restart after an earlier fault ({self.failure}): "
                "close every model, then load again"
            )

    def reserve(self, user: object, tp: int, footprint: Footprint) -> range:
        """The first `tp` cores, which have the one communicator; or for one rank, the emptiest core."""
        with _lock:
            self.require_sound()
            if tp > 1 and self._world not in (1, tp):
                raise Error(
                    f"this process's cores are joined for tp={self._world}, so tp={tp} cannot run beside "
                    f"them: use tp={self._world} or tp=1, or close every model first"
                )
            taken, count = list(self._users.values()), self.instance.cores
            used = [sum(size for cores, size in taken if core in cores) for core in range(count)]
            first = 0 if tp > 1 else min(reversed(range(count)), key=used.__getitem__)
            free = self.instance.chip.memory - max(used[first : first + tp])
            if footprint.total > free:
                raise DoesNotFit(footprint, self.instance, free)
            self._users[user], self._world = (range(first, first + tp), footprint.total), max(self._world, tp)
            return self._users[user][0]
