"""Snapshots of recurrent state. It cannot be cut back as KV can, so a prefix hit needs one."""

import enum
from collections.abc import Callable, Iterable, Sequence


class Priority(enum.IntEnum):
    SUPERSEDED = 0
    ROLLING = 1
    BOUNDARY = 3
    LAST_BOUNDARY = 8


class Snapshots:
    """Each is keyed by the hash of its prefix's last page.

    Agents take turns, which is the worst case for LRU, so eviction is GreedyDual: a use sets a
    snapshot's credit to its priority plus the last evicted credit, and the least goes first.
    """

    def __init__(self, empty_slot: int, slots: Iterable[int]) -> None:
        self.empty_slot = empty_slot
        """It is never written, so it holds the state before any token."""
        self._free = list(slots)
        self._slots: dict[bytes, int] = {}
        self._credits: dict[bytes, int] = {}  # the least recently touched first
        self._superseded: set[bytes] = set()
        self._floor = self.evictions = 0
        self.on_evict: Callable[[int, bytes], None] = lambda slot, page_hash: None
        """Called before the slot is overwritten, for a snapshot that may be wanted again."""

    @property
    def count(self) -> int:
        return len(self._slots)

    def __contains__(self, page_hash: bytes) -> bool:
        return page_hash in self._slots

    def latest(self, hashes: Sequence[bytes]) -> tuple[int, int]:
        """How many of these pages the latest snapshot covers, and its slot."""
        for count in range(len(hashes), 0, -1):
            if hashes[count - 1] in self:
                return count, self._slots[hashes[count - 1]]
        return 0, self.empty_slot

    def touch(self, page_hash: bytes, priority: Priority) -> None:
        if page_hash in self:
            self._credits.pop(page_hash, None)
            self._credits[page_hash] = self._floor + priority
            (self._superseded.discard if priority else self._superseded.add)(page_hash)

    def add(self, page_hash: bytes, priority: Priority) -> int | None:
        """The slot to copy the state to, unless it is kept already or nothing can be."""
        if page_hash in self or not (self._free or self._slots):
            return None
        if not self._free:
            least = min(self._credits, key=self._credits.__getitem__)
            self._floor = self._credits[least]
            self.evictions += 1
            if least not in self._superseded:
                self.on_evict(self._slots[least], least)
            self.discard(least)
        self._slots[page_hash] = self._free.pop()
        self.touch(page_hash, priority)
        return self._slots[page_hash]

    def discard(self, page_hash: bytes) -> None:
        if page_hash in self:
            self._free.append(self._slots.pop(page_hash))
            del self._credits[page_hash]
            self._superseded.discard(page_hash)

    def clear(self) -> None:
        for page_hash in list(self._slots):
            self.discard(page_hash)
