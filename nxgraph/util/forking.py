"""A forked child has copies of its parent's locks but none of its threads, so it would wait for ever."""

import os

from nxgraph.errors import Error


class ForkGuard:
    """Ties an object that relies on threads to the first process that uses it. The guard takes no lock."""

    def __init__(self, name: str) -> None:
        self._name, self._pid = name, 0

    @property
    def forked(self) -> bool:
        return self._pid not in (0, os.getpid())

    def check(self) -> None:
        """Raise if another process came first."""
        if self.forked:
            advice = 'start processes with multiprocessing\'s "spawn" method'
            raise Error(f"{self._name} does not survive a fork: {advice}")
        self._pid = self._pid or os.getpid()
