"""Which slots of recurrent state hold the state after a known prefix."""

import enum
from collections.abc import Iterable, Sequence


class Worth(enum.IntEnum):
    SUPERSEDED = 0
    PASSING = 1
    BOUNDARY = 3
    LAST_BOUNDARY = 8


class Snapshots:
    """Each is named by the digest of its prefix's last page.

    Agents take turns, which is the worst case for evicting by age alone. So each use gives a
    snapshot a credit, above that of the last one evicted, and the least credit goes first.
    """

    def __init__(self, empty_slot: int, slots: Iterable[int]) -> None:
        self.empty_slot = empty_slot
        """It is never written, so it holds the state before any token."""
        self._free = list(slots)
        self._slots: dict[bytes, int] = {}
        self._credits: dict[bytes, int] = {}  # the least recently rated first
        self._floor = 0

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._slots

    def latest(self, digests: Sequence[bytes]) -> tuple[int, int]:
        """How many of these pages the latest snapshot covers, and its slot."""
        for count in range(len(digests), 0, -1):
            if digests[count - 1] in self:
                return count, self._slots[digests[count - 1]]
        return 0, self.empty_slot

    def rate(self, digest: bytes, worth: Worth) -> None:
        if digest in self:
            self._credits.pop(digest, None)
            self._credits[digest] = self._floor + worth

    def add(self, digest: bytes, worth: Worth) -> int | None:
        """The slot to copy the state to, unless it is kept already or nothing can be."""
        if digest in self or not (self._free or self._slots):
            return None
        if not self._free:
            least = min(self._credits, key=self._credits.__getitem__)
            self._floor = self._credits[least]
            self.discard(least)
        self._slots[digest] = self._free.pop()
        self.rate(digest, worth)
        return self._slots[digest]

    def discard(self, digest: bytes) -> None:
        if digest in self:
            self._free.append(self._slots.pop(digest))
            del self._credits[digest]
