"""The allocator of one pool's pages, with reference counts and a cache of prefixes."""

from collections import OrderedDict

SCRATCH = 0  # Padding writes to this page, and a block table names it where a page is absent.


class PagePool:
    """A page is free, held by sequences, or idle. An idle page is kept for a prompt with the same prefix.

    Pages from `size` up to `limit` are used only once held pages leave no other room, so that idle pages
    do not take memory that nobody asked for.
    """

    def __init__(self, size: int, limit: int) -> None:
        self.size, self.limit = min(size, limit), limit
        self.ref_counts: dict[int, int] = {}
        self.idle: OrderedDict[int, None] = OrderedDict()  # oldest first
        self._free: list[int] = []
        self._untouched = SCRATCH + 1
        self._by_prefix: dict[bytes, int] = {}
        self._prefix: dict[int, bytes] = {}

    @property
    def available(self) -> int:
        return self.limit - 1 - len(self.ref_counts)

    def take(self) -> int:
        if self._free:
            page = self._free.pop()
        elif self._untouched == self.size and self.idle:
            page, _ = self.idle.popitem(last=False)
            self.unpublish(page)
        else:
            assert self._untouched < self.limit, "the caller checks `available`"
            if self._untouched == self.size:
                self.size = min(4 * self.size, self.limit)
            page, self._untouched = self._untouched, self._untouched + 1
        self.ref_counts[page] = 1
        return page

    def hold(self, page: int) -> None:
        if page != SCRATCH:
            self.ref_counts[page] = self.ref_counts.get(page, 0) + 1
            self.idle.pop(page, None)

    def drop(self, page: int) -> None:
        if page == SCRATCH:
            return
        self.ref_counts[page] -= 1
        if not self.ref_counts[page]:
            del self.ref_counts[page]
            if page in self._prefix:
                self.idle[page] = None
            else:
                self._free.append(page)

    def publish(self, page: int, prefix: bytes) -> None:
        """Offer a full page to every sequence that starts with `prefix`."""
        if page != SCRATCH and prefix not in self._by_prefix:
            self._by_prefix[prefix], self._prefix[page] = page, prefix

    def unpublish(self, page: int) -> None:
        if page in self._prefix:
            del self._by_prefix[self._prefix.pop(page)]
            if page in self.idle:
                del self.idle[page]
                self._free.append(page)

    def is_published(self, page: int) -> bool:
        return page in self._prefix

    def find(self, prefix: bytes) -> int:
        return self._by_prefix.get(prefix, SCRATCH)
