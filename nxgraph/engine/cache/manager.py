"""The KV-cache manager. It keeps the books on pages; the runner holds their contents."""

import hashlib
from array import array
from dataclasses import dataclass, field
from typing import NamedTuple

from nxgraph.engine.cache.pages import SCRATCH, PagePool
from nxgraph.programs.programs import PoolSizes, Window


@dataclass(eq=False)
class Row:
    """One sequence in the cache. Its first `computed` tokens have their keys and values there.

    Whatever is written past `computed` counts for nothing, so rolling back takes no work.
    """

    tokens: list[int]
    regime: bytes  # rows share pages only within a regime, as rotary angles may depend on length
    tables: dict[Window, list[int]]
    computed: int = 0
    borrowed: bool = False  # whether it started from pages that another row wrote
    prefixes: list[bytes] = field(default_factory=list)  # for each full page, a hash of all up to its end


class Copy(NamedTuple):
    window: Window
    source: int
    destination: int


@dataclass(frozen=True)
class Usage:
    """Pages of one pool: held by requests, idle for reuse, and in all."""

    window: Window
    page_size: int
    held: int
    idle: int
    capacity: int


class CacheUsage(list[Usage]):
    """The pools at one moment."""

    def _repr_html_(self) -> str:
        from nxgraph.display.cache import html

        return html(self)


class KVCache:
    def __init__(self, page_size: int, sizes: PoolSizes, limits: PoolSizes, *, reuse: bool = True) -> None:
        self.page_size, self.reuse = page_size, reuse
        self.pools = {window: PagePool(sizes[window], limit) for window, limit in limits.items()}
        self.copies: list[Copy] = []  # to be made before the next step

    def usage(self) -> list[Usage]:
        return [
            Usage(window, self.page_size, len(pool.holders), len(pool.idle), pool.limit - 1)
            for window, pool in self.pools.items()
        ]

    def open(self, tokens: list[int], regime: bytes, most: int, parent: Row | None = None) -> Row:
        """A row that starts from up to `most` tokens that are cached already, in `parent` or by prefix."""
        row = Row(tokens, regime, {window: [] for window in self.pools})
        if not (parent and self._fork(row, parent, most)) and self.reuse:
            self._hash_prefixes(row, most // self.page_size)
            found = {window: [pool.find(key) for key in row.prefixes] for window, pool in self.pools.items()}
            self._adopt(row, found, self._longest_hit(found, len(row.prefixes)) * self.page_size)
        return row

    def _fork(self, row: Row, parent: Row, most: int) -> bool:
        shared = min(most, parent.computed) if parent.regime == row.regime else 0
        if row.tokens[:shared] != parent.tokens[:shared]:
            shared = next(n for n in range(shared) if row.tokens[n] != parent.tokens[n])
        pages = -(-shared // self.page_size)
        if not shared or any(
            SCRATCH in table[self._first_page(w, shared) : pages] for w, table in parent.tables.items()
        ):
            return False
        row.prefixes = parent.prefixes[: shared // self.page_size]
        self._adopt(row, parent.tables, shared)
        return True

    def _first_page(self, window: Window, position: int) -> int:
        """The first page that the token at `position` attends to."""
        return 0 if window is None else max(0, position - window + 1) // self.page_size

    def _longest_hit(self, found: dict[Window, list[int]], pages: int) -> int:
        """The most pages that can be skipped: each table must have those that the next token sees."""
        while True:
            spans = [
                (table, range(self._first_page(w, pages * self.page_size), pages))
                for w, table in found.items()
            ]
            gaps = [n for table, span in spans for n in span if table[n] == SCRATCH]
            if not gaps:
                return pages
            pages = min(gaps)

    def _adopt(self, row: Row, tables: dict[Window, list[int]], computed: int) -> None:
        row.computed, row.borrowed = computed, computed > 0
        for window, pool in self.pools.items():
            first = self._first_page(window, computed)
            row.tables[window] = [SCRATCH] * first + tables[window][first : -(-computed // self.page_size)]
            for page in row.tables[window]:
                pool.hold(page)

    def _hash_prefixes(self, row: Row, pages: int) -> None:
        for n in range(len(row.prefixes), pages):
            tokens = array("i", row.tokens[n * self.page_size : (n + 1) * self.page_size]).tobytes()
            row.prefixes.append(hashlib.sha256((row.prefixes[-1] if n else row.regime) + tokens).digest())

    def _shares_last_page(self, row: Row, window: Window) -> bool:
        table, last = row.tables[window], row.computed // self.page_size
        return last < len(table) and self.pools[window].holders[table[last]] > 1

    def _new_pages(self, row: Row, window: Window, end: int) -> int:
        return -(-end // self.page_size) - len(row.tables[window]) + self._shares_last_page(row, window)

    def fits(self, row: Row, end: int) -> bool:
        """Whether there are pages to write the row's tokens up to `end`."""
        return all(self._new_pages(row, window, end) <= pool.available for window, pool in self.pools.items())

    def shortfall(self, row: Row, chunk: int) -> dict[Window, int]:
        """The pages that each pool lacks to prefill the rest of the row, `chunk` tokens at a time."""
        lacking = {}
        for window, pool in self.pools.items():
            pages = self._new_pages(row, window, len(row.tokens))
            if window is not None:  # it frees pages on the way, and holds at most a window and a chunk
                pages = min(pages, -(-(window + chunk) // self.page_size) + 1)
            if pages > pool.available:
                lacking[window] = pages - pool.available
        return lacking

    def reserve(self, row: Row, end: int) -> bool:
        """Give the row pages of its own for its tokens up to `end`, or none and return False."""
        if not self.fits(row, end):
            return False
        last = row.computed // self.page_size
        for window, pool in self.pools.items():
            table = row.tables[window]
            if self._shares_last_page(row, window):
                self.copies.append(copy := Copy(window, table[last], pool.take()))
                pool.drop(copy.source)
                table[last] = copy.destination
            elif last < len(table):
                pool.unpublish(table[last])
            table.extend(pool.take() for _ in range(len(table), -(-end // self.page_size)))
        return True

    def commit(self, row: Row, computed: int, *, slack: int = 0) -> None:
        """Accept the row's tokens up to `computed`. A fork may still go back by `slack` of them."""
        full = range(row.computed // self.page_size, computed // self.page_size if self.reuse else 0)
        self._hash_prefixes(row, full.stop)
        row.computed = computed
        for window, pool in self.pools.items():
            table = row.tables[window]
            for n in full:
                pool.publish(table[n], row.prefixes[n])
            while len(table) > -(-computed // self.page_size):
                pool.drop(table.pop())
            behind = self._first_page(window, computed - slack) - 1
            while behind >= 0 and table[behind] != SCRATCH:
                pool.drop(table[behind])
                table[behind], behind = SCRATCH, behind - 1

    def withdraw(self, row: Row) -> None:
        """Offer the row's pages to no other."""
        for window, pool in self.pools.items():
            for page in row.tables[window]:
                pool.unpublish(page)

    def release(self, row: Row) -> None:
        for window, pool in self.pools.items():
            while row.tables[window]:  # last page first, so that it is evicted before those it depends on
                pool.drop(row.tables[window].pop())
        row.computed = 0
