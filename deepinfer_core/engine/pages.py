"""Who holds which page of the cache, and which prefixes the pages hold."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable, Reversible


class PagePool:
    """Pages 1 to `size`. Page 0 takes the writes of padding.

    A shared page that nobody holds counts as free, but keeps its content until it is needed.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._holders = [0] * (size + 1)
        self._blank = list(range(size, 0, -1))
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._page_of: dict[bytes, int] = {}
        self._key_of: dict[int, bytes] = {}

    @property
    def free(self) -> int:
        return len(self._blank) + len(self._idle)

    def find(self, keys: Iterable[bytes]) -> list[int]:
        """Return the pages of the leading keys, up to the first that is not cached."""
        pages = []
        for key in keys:
            if (page := self._page_of.get(key)) is None:
                break
            pages.append(page)
        return pages

    def shortfall(self, count: int, found: list[int]) -> int:
        """Return how many free pages are lacking for `acquire`."""
        return max(0, count - len(found) + sum(page in self._idle for page in found) - self.free)

    def held_alone(self, pages: Iterable[int]) -> int:
        """Return how many of a holder's pages would come free if it let go."""
        return sum(self._holders[page] == 1 for page in pages)

    def acquire(self, count: int, *, found: list[int]) -> list[int]:
        """Hold `found` and further pages, `count` in all."""
        for page in found:
            self._idle.pop(page, None)
            self._holders[page] += 1
        return found + [self.take() for _ in range(count - len(found))]

    def take(self) -> int:
        """Hold one free page."""
        if self._blank:
            page = self._blank.pop()
        else:
            page, _ = self._idle.popitem(last=False)
            del self._page_of[self._key_of.pop(page)]
        self._holders[page] = 1
        return page

    def share(self, page: int, key: bytes) -> None:
        """Let others find a full page, unless they can already find its twin."""
        if self._page_of.setdefault(key, page) == page:
            self._key_of[page] = key

    def release(self, pages: Reversible[int], *, evict_first: bool = False) -> None:
        # The last page is evicted first: without the pages before it, nobody could find it.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] > 0:
                continue
            if page in self._key_of:
                self._idle[page] = None
                if evict_first:
                    self._idle.move_to_end(page, last=False)
            else:
                self._blank.append(page)
