"""The pages (blocks) of the KV cache: who holds each, and which prefix it stores."""

from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable, Sequence


class BlockManager:
    """Reference-counted pages. A released page stays reusable until its room is needed."""

    def __init__(self, page_count: int) -> None:
        self.page_count, self.evictions = page_count, 0
        self.on_evict: Callable[[int, bytes], None] = lambda page, page_hash: None
        self._ref_counts = [0] * page_count
        self._free = OrderedDict.fromkeys(range(page_count))  # first to be overwritten first
        self._page_of_hash: dict[bytes, int] = {}
        self._hash_of_page: dict[int, bytes] = {}

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._page_of_hash

    @property
    def free_count(self) -> int:
        return len(self._free)

    def longest_prefix(self, hashes: Sequence[bytes]) -> list[int]:
        pages = []
        for page_hash in hashes:
            if page_hash not in self._page_of_hash:
                break
            pages.append(self._page_of_hash[page_hash])
        return pages

    def can_acquire(
        self, fresh_count: int, shared: Sequence[int] = (), released: Iterable[int] = ()
    ) -> bool:
        """Now, or once these holds on pages were released."""
        freed = {
            page for page, holds in Counter(released).items() if holds == self._ref_counts[page]
        }
        unheld = sum(page in self._free or page in freed for page in shared)
        return fresh_count + unheld <= len(self._free) + len(freed)

    def acquire(self, fresh_count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the shared pages and as many fresh ones; if there is no room, hold nothing."""
        if not self.can_acquire(fresh_count, shared):
            return None
        for page in shared:
            self._free.pop(page, None)
        fresh = [self._free.popitem(last=False)[0] for _ in range(fresh_count)]
        for page in fresh:
            if page_hash := self._hash_of_page.pop(page, None):
                del self._page_of_hash[page_hash]
                self.evictions += 1
                self.on_evict(page, page_hash)
        pages = [*shared, *fresh]
        for page in pages:
            self._ref_counts[page] += 1
        return pages

    def publish(self, page: int, page_hash: bytes) -> None:
        """Offer a full page for reuse."""
        if (duplicate := self._page_of_hash.get(page_hash)) is not None:
            if self._ref_counts[duplicate]:
                return
            # The free copy would be overwritten first, leaving a hole in this sequence's prefix.
            del self._hash_of_page[duplicate]
            self._free.move_to_end(duplicate, last=False)
        self._page_of_hash[page_hash] = page
        self._hash_of_page[page] = page_hash

    def unpublish_all(self) -> None:
        self._page_of_hash.clear()
        self._hash_of_page.clear()

    def release(self, pages: Sequence[int]) -> None:
        # A page is of no use without those before it, so a sequence's tail is overwritten first.
        for page in reversed(pages):
            self._ref_counts[page] -= 1
            if self._ref_counts[page] == 0:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._hash_of_page)
