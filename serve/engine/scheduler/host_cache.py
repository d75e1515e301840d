"""A second tier of the prefix cache: pages and snapshots that the device evicts go to host memory.

This is the bookkeeping. `runner/host_store.py` holds the bytes, and moves them on its own thread.
"""

import itertools
from collections import OrderedDict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol

from callwright.serve.engine.scheduler.block_manager import BlockManager
from callwright.serve.engine.scheduler.snapshots import Priority, Snapshots

Kind = Literal["page", "snapshot"]
Key = tuple[Kind, bytes]

TRANSFER_BYTES = 64 << 20
"""The most that one transfer moves for each device, unless a single entry is larger."""
STAGED_TRANSFERS = 2


class Transfers(Protocol):
    """Moves entries of one kind. None of these waits for the device."""

    def save(self, keys: Sequence[Key], indices: Sequence[int]) -> None:
        """Read these pages or slots before any later step writes them."""

    def stage(self, keys: Sequence[Key]) -> Future[Any]:
        """Begin to upload saved entries."""

    def load(self, kind: Kind, indices: Sequence[int]) -> None:
        """Write the oldest staged upload to these pages or slots. With none, discard it."""

    def drop(self, keys: Sequence[Key]) -> None: ...


def transfer_sizes(entry_bytes: int) -> list[int]:
    """How many entries a transfer may have, the most first. Each size is compiled once."""
    return [size for size in (64, 16, 4) if size * entry_bytes <= TRANSFER_BYTES] + [1]


class _Upload(NamedTuple):
    keys: list[Key]
    pages: list[int]  # none for a snapshot, which gets its slot last


@dataclass
class _Fetch:
    """Brings back one prefix, and holds its pages until the sequence that wants it starts."""

    owner: object
    held: list[int]
    unstaged: deque[_Upload]
    staged: deque[tuple[_Upload, Future[Any]]] = field(default_factory=deque)


class HostCache:
    """An LRU cache, keyed by the prefix cache's hashes, which cover salts and adapters too."""

    def __init__(
        self,
        transfers: Transfers,
        capacity: int,
        entry_bytes: Mapping[Kind, int],
        blocks: BlockManager,
        snapshots: Snapshots | None,
    ) -> None:
        """Sizes are bytes for each device."""
        self.used_bytes = self.fetched_pages = self.evictions = 0
        self._transfers, self._capacity, self._entry_bytes = transfers, capacity, entry_bytes
        self._blocks, self._snapshots = blocks, snapshots
        self._saved: OrderedDict[Key, None] = OrderedDict()
        self._pinned: set[Key] = set()
        # One long prompt can evict gigabytes. They are saved a little in each step, and at the
        # latest just before they are overwritten.
        self._unsaved: dict[int, bytes] = {}
        self._unsaved_pages: dict[bytes, int] = {}
        self._fetch: _Fetch | None = None
        blocks.on_evict = self._note_evicted
        if snapshots is not None:
            snapshots.on_evict = lambda slot, page_hash: self._save({("snapshot", page_hash): slot})

    def __contains__(self, key: Key) -> bool:
        return key in self._saved or (key[0] == "page" and key[1] in self._unsaved_pages)

    @property
    def fetched_for(self) -> object:
        """The owner of a fetch that is complete."""
        fetch = self._fetch
        return fetch.owner if fetch and not fetch.unstaged and not fetch.staged else None

    def pending(self) -> list[Future[Any]]:
        return [future for _, future in self._fetch.staged] if self._fetch else []

    def reach(self, hashes: Sequence[bytes]) -> int:
        """How many of these pages the device and the host together could spare a prefill."""
        blocks, snapshots = self._blocks, self._snapshots
        known = itertools.takewhile(lambda one: one in blocks or ("page", one) in self, hashes)
        count = len(list(known))
        while count and snapshots is not None:
            if hashes[count - 1] in snapshots or ("snapshot", hashes[count - 1]) in self:
                break
            count -= 1
        return count

    def fetch(self, owner: object, hashes: Sequence[bytes]) -> None:
        """Begin to bring back a prefix that is in reach, unless another is on its way."""
        if self._fetch:
            return
        missing = [one for one in hashes if one not in self._blocks]
        keys: list[Key] = [("page", one) for one in missing]
        state: list[Key] = []
        if self._snapshots is not None and hashes[-1] not in self._snapshots:
            state = [("snapshot", hashes[-1])]
        self._pinned = {*keys, *state}
        self.save_pages(
            [page for one in missing if (page := self._unsaved_pages.get(one, -1)) >= 0]
        )
        present = [page for one in hashes for page in self._blocks.longest_prefix([one])]
        is_whole = all(key in self._saved for key in self._pinned)
        if not is_whole or (held := self._blocks.acquire(len(keys), present)) is None:
            self._pinned = set()
            return
        fresh = held[len(present) :]
        uploads = deque(_Upload(keys[part], fresh[part]) for part in self._parts("page", len(keys)))
        uploads.extend(_Upload([key], []) for key in state)
        self._fetch = _Fetch(owner, held, uploads)
        self._stage(self._fetch)

    def advance(self) -> None:
        """Between steps: save some evicted pages, and take in the uploads that have arrived."""
        most = transfer_sizes(self._entry_bytes["page"])[0]
        self.save_pages(list(itertools.islice(self._unsaved, most)))
        if fetch := self._fetch:
            while fetch.staged and fetch.staged[0][1].done():
                self._load(fetch.staged.popleft()[0])
            self._stage(fetch)

    def end_fetch(self, owner: object) -> None:
        """Let go of this owner's pages. Those that have arrived stay in the device's cache."""
        if (fetch := self._fetch) and fetch.owner is owner:
            for upload, _ in fetch.staged:
                self._transfers.load(upload.keys[0][0], [])
            self._blocks.release(fetch.held)
            self._fetch, self._pinned = None, set()

    def save_pages(self, pages: Iterable[int]) -> None:
        """Call it before writing any page, since that may still hold an evicted prefix."""
        hashes = {page: self._unsaved.pop(page) for page in pages if page in self._unsaved}
        for page_hash in hashes.values():
            del self._unsaved_pages[page_hash]
        self._save({("page", page_hash): page for page, page_hash in hashes.items()})

    def clear(self) -> None:
        self.end_fetch(self._fetch and self._fetch.owner)
        self._transfers.drop(list(self._saved))
        for table in (self._saved, self._unsaved, self._unsaved_pages):
            table.clear()
        self.used_bytes = 0

    def _note_evicted(self, page: int, page_hash: bytes) -> None:
        if ("page", page_hash) in self._saved:
            self._saved.move_to_end(("page", page_hash))
        elif page_hash not in self._unsaved_pages:
            self._unsaved[page], self._unsaved_pages[page_hash] = page_hash, page

    def _save(self, indices: Mapping[Key, int]) -> None:
        """They are all of one kind."""
        dropped: list[Key] = []
        for key in indices:
            if key not in self._saved:
                self.used_bytes += self._entry_bytes[key[0]]
            self._saved[key] = None
            self._saved.move_to_end(key)
        if self.used_bytes > self._capacity:
            # Entries that a fetch needs go last, and then only if they are new.
            older = (key for key in self._saved if key not in self._pinned)
            for key in itertools.chain(older, (key for key in indices if key in self._pinned)):
                if self.used_bytes <= self._capacity:
                    break
                dropped.append(key)
                self.used_bytes -= self._entry_bytes[key[0]]
            for key in dropped:
                del self._saved[key]
            self.evictions += len(dropped)
            self._transfers.drop(dropped)
        if kept := [key for key in indices if key in self._saved]:
            for part in self._parts(kept[0][0], len(kept)):
                self._transfers.save(kept[part], [indices[key] for key in kept[part]])

    def _stage(self, fetch: _Fetch) -> None:
        while fetch.unstaged and len(fetch.staged) < STAGED_TRANSFERS:
            upload = fetch.unstaged.popleft()
            fetch.staged.append((upload, self._transfers.stage(upload.keys)))

    def _load(self, upload: _Upload) -> None:
        (kind, first_hash), indices = upload.keys[0], upload.pages
        if self._snapshots is not None and kind == "snapshot":
            slot = self._snapshots.add(first_hash, Priority.LAST_BOUNDARY)
            indices = [] if slot is None else [slot]
        self.save_pages(upload.pages)
        self._transfers.load(kind, indices)
        for page, (_, page_hash) in zip(upload.pages, upload.keys, strict=False):
            self._blocks.publish(page, page_hash)
        self.fetched_pages += len(upload.pages)
        for key in upload.keys:  # the device has it again, so the host's copy is the first to go
            self._pinned.discard(key)
            self._saved.move_to_end(key, last=False)

    def _parts(self, kind: Kind, count: int) -> Iterator[slice]:
        start = 0
        for size in transfer_sizes(self._entry_bytes[kind]):
            while start + size <= count:
                yield slice(start, start := start + size)
