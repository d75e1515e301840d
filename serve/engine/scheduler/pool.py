"""The slots and the cache that sequences share. Data-parallel attention has one for each rank."""

from array import array
from collections.abc import Iterable, Mapping, Sequence

from callwright.serve.engine.scheduler.block_manager import BlockManager
from callwright.serve.engine.scheduler.host_cache import HostCache, Kind, Transfers
from callwright.serve.engine.scheduler.prefix_cache import PrefixCache, PrefixHit
from callwright.serve.engine.scheduler.snapshots import Snapshots
from callwright.serve.engine.sequence import SequenceState


class CachePool:
    def __init__(
        self,
        *,
        page_count: int,
        page_size: int,
        slot_count: int,
        snapshot_count: int | None = None,
        rank: int = 0,
    ) -> None:
        """`snapshot_count` is None for a model with no recurrent state.

        Slots are numbered across the ranks. Pages and snapshots are numbered within each.
        """
        self.rank, self.page_size = rank, page_size
        self.blocks = BlockManager(page_count)
        self.snapshots = None
        if snapshot_count is not None:
            spare = range(slot_count + 1, slot_count + 1 + snapshot_count)
            self.snapshots = Snapshots(slot_count, spare)
        self.prefixes = PrefixCache(self.blocks, page_size, self.snapshots)
        self.host: HostCache | None = None
        self.free_slots = list(range(rank * slot_count, (rank + 1) * slot_count))
        self.running: list[SequenceState] = []

    def add_host_cache(
        self, transfers: Transfers, capacity: int, entry_bytes: Mapping[Kind, int]
    ) -> None:
        self.host = HostCache(transfers, capacity, entry_bytes, self.blocks, self.snapshots)

    def pages_for(self, length: int) -> int:
        return -(-length // self.page_size)

    def has_room(
        self, seq: SequenceState, hit: PrefixHit, leaving: Sequence[SequenceState] = ()
    ) -> bool:
        """Pages for the whole prompt are taken at once, so prefills never preempt each other."""
        fresh = self.pages_for(len(seq.tokens)) - len(hit.pages)
        released = (page for one in leaving for page in one.pages)
        return bool(self.free_slots or leaving) and self.blocks.can_acquire(
            fresh, hit.pages, released
        )

    def cached_pages(self, seq: SequenceState, hit: PrefixHit) -> int:
        """Those of the hit, or more if host memory has more."""
        if self.host is None or self.host.fetched_for is seq:
            return len(hit.pages)
        return self.host.reach(self.prefixes.reusable_hashes(seq))

    def start(self, seq: SequenceState, shared: Sequence[int], computed: int) -> bool:
        """Give a sequence a slot, and its own pages after the shared ones, if there is room."""
        fresh = self.pages_for(len(seq.tokens)) - len(shared)
        if not self.free_slots or (pages := self.blocks.acquire(fresh, shared)) is None:
            return False
        seq.pages, seq.computed = array("i", pages), computed
        seq.slot, seq.rank = self.free_slots.pop(), self.rank
        self.running.append(seq)
        return True

    def reserve(self, seq: SequenceState, length: int) -> bool:
        if (missing := self.pages_for(length) - len(seq.pages)) <= 0:
            return True
        seq.pages.extend(pages := self.blocks.acquire(missing) or ())
        return bool(pages)

    def before_writing(self, pages: Iterable[int]) -> None:
        if self.host:
            self.host.save_pages(pages)

    def release(self, seq: SequenceState) -> None:
        self.running.remove(seq)
        self.blocks.release(seq.pages)
        self.free_slots.append(seq.slot)
        seq.pages, seq.computed, seq.slot = array("i"), 0, -1

    def clear(self) -> None:
        if self.host:
            self.host.clear()
        self.prefixes.clear()
