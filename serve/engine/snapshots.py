"""Which slots of recurrent state hold the state after a known prefix."""

from collections import OrderedDict
from collections.abc import Iterable, Sequence


class Snapshots:
    """Each is named by the digest of its prefix's last page. The least recently used goes first."""

    def __init__(self, empty_slot: int, slots: Iterable[int]) -> None:
        self.empty_slot = empty_slot
        """It is never written, so it holds the state before any token."""
        self._free = list(slots)
        self._slot_of_digest: OrderedDict[bytes, int] = OrderedDict()

    def __contains__(self, digest: bytes) -> bool:
        return digest in self._slot_of_digest

    def latest(self, digests: Sequence[bytes]) -> tuple[int, int]:
        """How many of these pages the latest snapshot covers, and its slot."""
        for count in range(len(digests), 0, -1):
            if digests[count - 1] in self:
                return count, self._slot_of_digest[digests[count - 1]]
        return 0, self.empty_slot

    def touch(self, digest: bytes) -> None:
        if digest in self:
            self._slot_of_digest.move_to_end(digest)

    def add(self, digest: bytes) -> int | None:
        """The slot to copy the state to, unless it is kept already or nothing can be."""
        self.touch(digest)
        if digest in self or not (self._free or self._slot_of_digest):
            return None
        slot = self._free.pop() if self._free else self._slot_of_digest.popitem(last=False)[1]
        self._slot_of_digest[digest] = slot
        return slot

    def discard(self, digest: bytes) -> None:
        if digest in self:
            self._free.append(self._slot_of_digest.pop(digest))
