"""Decides which tokens each step computes: batching, chunking, prefix reuse and preemption."""

import itertools
from array import array
from collections import deque
from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from callwright.serve.engine.images import PlacedImage
from callwright.serve.engine.scheduler.block_manager import BlockManager, page_digest
from callwright.serve.engine.scheduler.snapshots import Snapshots, Worth

ON_DEVICE = -1
"""Stands for a guessed token that only the device knows."""

_MILESTONE_TOKENS = 1024
_SHORT = 64  # tokens; more than most injected text


@dataclass(eq=False)
class Job:
    """A request's tokens and its place in the cache."""

    id: int
    tokens: list[int]
    """The prompt, then what has been sampled."""
    reuse_limit: int | None = None
    """Positions from here on must be computed even if they are cached."""
    boundaries: set[int] = field(default_factory=set)
    """Where later prompts are likely to part from this one, so recurrent state is kept there."""
    images: Sequence[PlacedImage] = ()
    features: dict[int, Future[Any]] = field(default_factory=dict)
    """Of the images that it has yet to read, by their starts."""
    salt: bytes = b""
    """A digest. Jobs share pages only if theirs are equal."""
    computed: int = 0
    """How many of the tokens are in the cache."""
    slot: int = -1
    """While running, its row in the per-request state on the device."""
    pages: "array[int]" = field(default_factory=lambda: array("i"))
    digests: list[bytes] = field(default_factory=list)
    passing: dict[bool, bytes] = field(default_factory=dict)
    """Its last snapshot at no boundary; under True, the last such at a milestone."""

    def worth_at(self, place: int) -> Worth:
        if place not in self.boundaries:
            return Worth.PASSING
        return Worth.LAST_BOUNDARY if place == max(self.boundaries) else Worth.BOUNDARY


class Chunk(NamedTuple):
    """The tokens `job.tokens[start:end]`, for one step. Decoding is a chunk of one."""

    job: Job
    start: int
    end: int
    admitted: bool = False
    """The job has just taken its slot, which still holds another's state."""
    restore_from: int | None = None
    """For a job that was just admitted, the slot that has its recurrent state."""
    guess: Sequence[int] = ()
    """Tokens that may follow. They run through the model too, and are not committed."""
    unverified: Sequence[int] | None = None
    """Given if it follows a step that is still running: that step's guess. The device will move the
    chunk past as much of it as is accepted."""

    @property
    def size(self) -> int:
        """At most, while it is unverified."""
        return self.end - self.start + len(self.guess) + len(self.unverified or ())

    @property
    def is_last(self) -> bool:
        return self.end == len(self.job.tokens)


class Scheduler:
    """First come, first served. When pages run out, the youngest job gives its own back."""

    def __init__(
        self,
        *,
        page_count: int,
        page_size: int,
        max_batch: int,
        step_tokens: int,
        snapshots: Snapshots | None = None,
        is_ready: Callable[[Job, int], bool] = lambda job, start: True,
    ) -> None:
        """`snapshots` is for a model with recurrent state.

        `is_ready` says whether a job can run from a position on. Others overtake one that cannot.
        """
        self._snapshots, self._is_ready = snapshots, is_ready
        self.pool = BlockManager(page_count)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # oldest first
        self.preemptions = 0
        self._page_size = page_size
        self._step_tokens, self._max_batch = step_tokens, max_batch
        self._free_slots = list(range(max_batch))

    def add(self, job: Job) -> None:
        # Only whole pages are shared, so state is kept only where one ends.
        places = job.boundaries if self._snapshots else ()
        job.boundaries = {place - place % self._page_size for place in places}
        self.waiting.append(job)

    def remove(self, job: Job) -> None:
        if job in self.running:
            self._evict(job)
        else:
            self.waiting.remove(job)

    def schedule(self, paused: Collection[Job] = ()) -> list[Chunk]:
        """Paused jobs keep their places, and get no chunk."""
        self._grow_running()
        # Decoding goes first, so that no prefill starves it.
        ready = (job for job in self.running if job not in paused)
        candidates = deque(sorted(ready, key=lambda job: len(job.tokens) - job.computed > _SHORT))
        chunks: list[Chunk] = []
        budget = self._step_tokens
        # Admitted behind an unfinished prompt, a job could not reuse what it shares with that one.
        while budget > 0 and (candidates or all(chunk.is_last for chunk in chunks)):
            admitted = not candidates
            job, restore_from = self._admit() if admitted else (candidates.popleft(), None)
            if job is None:
                break
            end = self._chunk_end(job, budget)
            chunks.append(Chunk(job, job.computed, end, admitted, restore_from))
            budget -= end - job.computed
        return chunks

    def continued(
        self, chunks: Sequence[Chunk], unverified: Mapping[int, Sequence[int]], paused: Sized
    ) -> list[Chunk]:
        """The step after these chunks, before its tokens are known, if it will only decode."""
        if len(chunks) + len(paused) < len(self.running) or self._next_to_admit():
            return []
        following = [
            Chunk(chunk.job, chunk.end, chunk.end + 1, unverified=unverified[row])
            for row, chunk in enumerate(chunks)
        ]
        has_room = all(self.reserve(one.job, one.start + one.size) for one in following)
        return following if has_room else []

    def as_fed(self, chunk: Chunk, accepted: int, guess: Sequence[int]) -> Chunk:
        """An unverified chunk, as the device runs it."""
        start = chunk.start if self._snapshots else chunk.start + accepted
        return Chunk(chunk.job, start, chunk.end + accepted, guess=guess)

    def most_accepted(self, job: Job) -> int:
        """Accepted tokens join the next chunk. Over a page's edge, they would cost a snapshot."""
        return -(len(job.tokens) + 1) % self._page_size if self._snapshots else self._step_tokens

    def reserve(self, job: Job, length: int) -> bool:
        """Give a job pages for so many tokens, if that preempts no one."""
        if len(job.pages) * self._page_size >= length:
            return True
        job.pages.extend(self.pool.acquire(self._pages_for(length) - len(job.pages)) or ())
        return len(job.pages) * self._page_size >= length

    def spare_rows(self, requests: int) -> int:
        """A guessed token takes a request's row of logits, so a full batch has none to spare."""
        return self._max_batch - requests

    def with_guesses(
        self, chunks: Sequence[Chunk], guessers: Sequence[Callable[[], Sequence[int]]]
    ) -> list[Chunk]:
        tokens = sum(chunk.size for chunk in chunks)
        spare, extended = min(self.spare_rows(len(chunks)), self._step_tokens - tokens), []
        for chunk, guesser in zip(chunks, guessers, strict=True):
            guess = guesser()[:spare] if spare else ()
            guess = guess[: self._room_to_guess(chunk, len(guess))]
            extended.append(chunk._replace(guess=guess))
            spare -= len(guess)
        return extended

    def confirm(self, job: Job, count: int) -> int:
        """So many guesses were right. Returns how many must run again, for recurrent state."""
        if self._snapshots:
            return count
        if count:
            self.commit(Chunk(job, job.computed, job.computed + count))
        return 0

    def commit(self, chunk: Chunk) -> int | None:
        """Record that a chunk is in the cache, and offer the pages that it filled for reuse.

        Returns the slot that the job's recurrent state must now be copied to, if any.
        """
        job = chunk.job
        job.computed = chunk.end
        if chunk.start // self._page_size == chunk.end // self._page_size:
            return None
        self._extend_digests(job)
        for index in range(chunk.start // self._page_size, chunk.end // self._page_size):
            self.pool.publish(job.pages[index], job.digests[index])
        if self._snapshots is None or chunk.end % self._page_size:
            return None
        digest = job.digests[chunk.end // self._page_size - 1]
        if chunk.end not in job.boundaries and digest not in self._snapshots:
            # A preempted job loses its last pages first, so an older snapshot is kept too.
            is_milestone = chunk.end % _MILESTONE_TOKENS == 0
            self._snapshots.discard(job.passing.get(is_milestone, b""))
            job.passing[is_milestone] = digest
        return self._snapshots.add(digest, job.worth_at(chunk.end))

    def _chunk_end(self, job: Job, budget: int) -> int:
        """State can be kept only at a chunk's end, so a prefill stops at boundaries and edges."""
        stops = (place for place in job.boundaries if place > job.computed)
        end = min(len(job.tokens), job.computed + budget, *stops)
        edge = end - end % self._page_size
        return edge if self._snapshots and end < len(job.tokens) and edge > job.computed else end

    def _room_to_guess(self, chunk: Chunk, wanted: int) -> int:
        """How many tokens past its end a chunk may run. It preempts no one for them."""
        job, end = chunk.job, chunk.start + chunk.size
        if chunk.unverified is None:
            wanted = min(wanted, self.most_accepted(job))
        self.reserve(job, end + wanted)
        return min(wanted, len(job.pages) * self._page_size - end)

    def _grow_running(self) -> None:
        index = 0
        while index < len(self.running):
            job = self.running[index]
            if self.reserve(job, len(job.tokens)):
                index += 1
            else:
                youngest = self.running[-1]
                self._evict(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1

    def _next_to_admit(self) -> tuple[Job, list[int], int, int | None] | None:
        """The job, its cached pages, how many of those it can reuse, and its state's slot."""
        for job in itertools.islice(self.waiting, len(self._free_slots)):
            self._extend_digests(job)
            # The last token is always computed: its logits are not cached.
            reusable = len(job.tokens) - 1 if job.reuse_limit is None else job.reuse_limit
            known = self.pool.longest_prefix(job.digests[: reusable // self._page_size])
            count, source = len(known), None
            if self._snapshots:
                count, source = self._snapshots.latest(job.digests[:count])
            if self._is_ready(job, count * self._page_size):
                return job, known, count, source
        return None

    def _admit(self) -> tuple[Job | None, int | None]:
        if (found := self._next_to_admit()) is None:
            return None, None
        (job, known, count, source), size = found, self._page_size
        # Room for the whole prompt is taken at once, so that prefills never preempt each other.
        pages = self.pool.acquire(self._pages_for(len(job.tokens)) - count, known[:count])
        if pages is None:
            return None, None
        job.pages, job.computed = array("i", pages), count * size
        job.slot = self._free_slots.pop()
        self.waiting.remove(job)
        self.running.append(job)
        if self._snapshots:
            if len(known) > count:  # where it parts from an earlier prompt, others may too
                job.boundaries.add(len(known) * size)
            for place, digest in zip(itertools.count(size, size), job.digests):
                is_kept = place in job.boundaries
                self._snapshots.rate(digest, job.worth_at(place) if is_kept else Worth.SUPERSEDED)
        return job, source

    def _evict(self, job: Job) -> None:
        self.running.remove(job)
        self.pool.release(job.pages)
        self._free_slots.append(job.slot)
        job.pages, job.computed, job.slot = array("i"), 0, -1
        job.features.clear()

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)

    def _extend_digests(self, job: Job) -> None:
        size = self._page_size
        for index in range(len(job.digests), len(job.tokens) // size):
            previous = job.digests[-1] if job.digests else job.salt
            start, end = index * size, (index + 1) * size
            shown = (one.image.digest for one in job.images if one.start < end and start < one.end)
            job.digests.append(page_digest(b"".join([previous, *shown]), job.tokens[start:end]))
