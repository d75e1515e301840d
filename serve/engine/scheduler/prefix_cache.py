"""Prefix caching: a sequence reuses the KV pages, and recurrent state, of an equal prefix."""

import hashlib
import itertools
from array import array
from collections.abc import Iterable
from typing import NamedTuple

from callwright.serve.engine.scheduler.block_manager import BlockManager
from callwright.serve.engine.scheduler.snapshots import Priority, Snapshots
from callwright.serve.engine.sequence import SequenceState

_MILESTONE_TOKENS = 1024


class PrefixHit(NamedTuple):
    pages: list[int]
    """The pages to reuse. With recurrent state, they end where a snapshot was taken."""
    snapshot: int | None
    matched_pages: int
    """How many are in the KV cache, with a snapshot or not."""


class PrefixCache:
    def __init__(self, blocks: BlockManager, page_size: int, snapshots: Snapshots | None) -> None:
        self._blocks, self._page_size, self._snapshots = blocks, page_size, snapshots

    def reusable_hashes(self, seq: SequenceState) -> list[bytes]:
        return self._page_hashes(seq)[: self._reusable_pages(seq)]

    def match(self, seq: SequenceState) -> PrefixHit:
        hashes = self.reusable_hashes(seq)
        pages = self._blocks.longest_prefix(hashes)
        if self._snapshots is None:
            return PrefixHit(pages, None, len(pages))
        count, slot = self._snapshots.latest(hashes[: len(pages)])
        return PrefixHit(pages[:count], slot, len(pages))

    def is_being_computed(self, seq: SequenceState, running: Iterable[SequenceState]) -> bool:
        """Whether a running sequence is about to fill a page that this one could then reuse."""
        hashes, reusable = self._page_hashes(seq), self._reusable_pages(seq)
        return any(
            (page := other.computed // self._page_size) < min(reusable, len(other.page_hashes))
            and other.page_hashes[page] == hashes[page]
            for other in running
        )

    def touch(self, seq: SequenceState, hit: PrefixHit) -> None:
        """On admission, refresh the snapshots of recurrent state where later prompts may diverge.

        Those places are `seq.boundaries`. The prefix's other snapshots become the first to evict.
        """
        if self._snapshots is None:
            return
        size = self._page_size
        if hit.matched_pages > len(hit.pages):  # it forks from an earlier prompt; others may too
            seq.boundaries.add(hit.matched_pages * size)
        for place, page_hash in zip(itertools.count(size, size), seq.page_hashes):
            self._snapshots.touch(page_hash, _priority(seq, place, Priority.SUPERSEDED))

    def insert(self, seq: SequenceState, start: int, end: int) -> int | None:
        """Offer the pages that these tokens filled. Returns the slot for a snapshot, if any."""
        size = self._page_size
        if start // size == end // size:
            return None
        hashes = self._page_hashes(seq)
        for index in range(start // size, end // size):
            self._blocks.publish(seq.pages[index], hashes[index])
        if self._snapshots is None or end % size:
            return None
        page_hash = hashes[end // size - 1]
        if end not in seq.boundaries and page_hash not in self._snapshots:
            # Between boundaries, each snapshot replaces the last. A preempted sequence loses its
            # last pages first, so it also keeps the one at the last multiple of the milestone.
            is_milestone = end % _MILESTONE_TOKENS == 0
            self._snapshots.discard(seq.rolling_snapshots.get(is_milestone, b""))
            seq.rolling_snapshots[is_milestone] = page_hash
        return self._snapshots.add(page_hash, _priority(seq, end, Priority.ROLLING))

    def clear(self) -> None:
        self._blocks.unpublish_all()
        if self._snapshots:
            self._snapshots.clear()

    def _reusable_pages(self, seq: SequenceState) -> int:
        return seq.reusable_tokens // self._page_size

    def _page_hashes(self, seq: SequenceState) -> list[bytes]:
        """Each covers the salt, and all tokens and images so far. A collision would mix prompts."""
        size, hashes = self._page_size, seq.page_hashes
        for start in range(len(hashes) * size, len(seq.tokens) - size + 1, size):
            end = start + size
            images = (one.image.digest for one in seq.images if one.start < end and start < one.end)
            tokens = array("q", seq.tokens[start:end]).tobytes()
            previous = hashes[-1] if hashes else seq.salt
            hashes.append(hashlib.sha256(b"".join([previous, *images, tokens])).digest())
        return hashes


def _priority(seq: SequenceState, place: int, otherwise: Priority) -> Priority:
    if place not in seq.boundaries:
        return otherwise
    return Priority.LAST_BOUNDARY if place == max(seq.boundaries) else Priority.BOUNDARY
