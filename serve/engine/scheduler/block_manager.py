"""Who holds each page of the KV cache, and which prefix it stores."""

import hashlib
from array import array
from collections import OrderedDict
from collections.abc import Sequence


def page_digest(previous: bytes, tokens: Sequence[int]) -> bytes:
    """Name a page by its tokens and all before them. A collision would mix up two prompts."""
    return hashlib.sha256(previous + array("q", tokens).tobytes()).digest()


class BlockManager:
    """Reference-counted pages. A released page stays reusable until its room is needed."""

    def __init__(self, page_count: int) -> None:
        self._holders = [0] * page_count
        self._free = OrderedDict.fromkeys(range(page_count))  # first to be overwritten first
        self._page_of_digest: dict[bytes, int] = {}
        self._digest_of_page: dict[int, bytes] = {}

    @property
    def free_count(self) -> int:
        return len(self._free)

    def longest_prefix(self, digests: Sequence[bytes]) -> list[int]:
        pages = []
        for digest in digests:
            if digest not in self._page_of_digest:
                break
            pages.append(self._page_of_digest[digest])
        return pages

    def acquire(self, fresh_count: int, shared: Sequence[int] = ()) -> list[int] | None:
        """Hold the shared pages and as many fresh ones; if there is no room, hold nothing."""
        if fresh_count + sum(page in self._free for page in shared) > len(self._free):
            return None
        for page in shared:
            self._free.pop(page, None)
        fresh = [self._free.popitem(last=False)[0] for _ in range(fresh_count)]
        for page in fresh:
            if page in self._digest_of_page:
                del self._page_of_digest[self._digest_of_page.pop(page)]
        pages = [*shared, *fresh]
        for page in pages:
            self._holders[page] += 1
        return pages

    def publish(self, page: int, digest: bytes) -> None:
        """Offer a full page for reuse."""
        if (twin := self._page_of_digest.get(digest)) is not None:
            if self._holders[twin]:
                return
            # The twin would be overwritten first, and leave a hole in this sequence's prefix.
            del self._digest_of_page[twin]
            self._free.move_to_end(twin, last=False)
        self._page_of_digest[digest] = page
        self._digest_of_page[page] = digest

    def release(self, pages: Sequence[int]) -> None:
        # A page is of no use without those before it, so a sequence's tail is overwritten first.
        for page in reversed(pages):
            self._holders[page] -= 1
            if self._holders[page] == 0:
                self._free[page] = None
                self._free.move_to_end(page, last=page in self._digest_of_page)
