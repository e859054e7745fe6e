"""The requests that wait for a place in the batch."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator

from nxgraph.engine.request import Request

_RESUMED = object()  # stands for the caller of every request that has run before


class WaitingQueue:
    """A queue that is round-robin over callers, and first in, first out for each of them.

    Preempted and resumed requests go first. Every operation but iteration takes constant time.
    """

    def __init__(self) -> None:
        self._queues: OrderedDict[Hashable, OrderedDict[Request, None]] = OrderedDict()  # next turn first
        self._callers: dict[Request, Hashable] = {}

    def __len__(self) -> int:
        return len(self._callers)

    def __iter__(self) -> Iterator[Request]:
        return iter(self._callers)

    def add(self, request: Request, caller: Hashable) -> None:
        if caller not in self._queues:
            self._queues[caller] = OrderedDict()
        self._queues[caller][request], self._callers[request] = None, caller

    def resume(self, request: Request, *, first: bool) -> None:
        """Put back a request that has run before, at the front or the back of the others that have."""
        self.add(request, _RESUMED)
        self._queues[_RESUMED].move_to_end(request, last=not first)

    def peek(self) -> Request:
        return next(iter(self._queues.get(_RESUMED) or next(iter(self._queues.values()))))

    def pop(self) -> None:
        """Remove the request that `peek` gives, which ends its caller's turn."""
        request = self.peek()
        self._queues.move_to_end(self._callers[request])
        self.discard(request)

    def discard(self, request: Request) -> None:
        if request in self._callers:
            queue = self._queues[caller := self._callers.pop(request)]
            del queue[request]
            if not queue:
                del self._queues[caller]
