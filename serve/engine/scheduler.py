"""Decides which tokens each step computes: batching, chunking, prefix reuse and preemption."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field

from callwright.serve.engine.pages import PagePool, page_digest


@dataclass(eq=False)
class Job:
    """A request's tokens and its place in the cache."""

    id: int
    tokens: list[int]
    """The prompt, then what has been sampled."""
    reuse_limit: int | None = None
    """Positions from here on must be computed even if they are cached."""
    computed: int = 0
    """How many of the tokens are in the cache."""
    slot: int = -1
    """While running, its row in the per-request state on the device."""
    pages: list[int] = field(default_factory=list)
    digests: list[bytes] = field(default_factory=list)


@dataclass(frozen=True)
class Chunk:
    """The tokens `job.tokens[start:end]`, for one step. Decoding is a chunk of one."""

    job: Job
    start: int
    end: int
    admitted: bool = False
    """The job has just taken its slot, which still holds another's state."""

    @property
    def is_last(self) -> bool:
        return self.end == len(self.job.tokens)


class Scheduler:
    """First come, first served. When pages run out, the youngest job gives its own back."""

    def __init__(self, *, page_count: int, page_size: int, max_batch: int, step_tokens: int):
        self.pool = PagePool(page_count)
        self.waiting: deque[Job] = deque()
        self.running: list[Job] = []  # oldest first
        self.preemptions = 0
        self._page_size = page_size
        self._step_tokens = step_tokens
        self._free_slots = list(range(max_batch))

    def add(self, job: Job) -> None:
        self.waiting.append(job)

    def remove(self, job: Job) -> None:
        if job in self.running:
            self._evict(job)
        else:
            self.waiting.remove(job)

    def schedule(self, paused: Collection[Job] = ()) -> list[Chunk]:
        """Paused jobs keep their places, and get no chunk."""
        self._grow_running()
        candidates = deque(job for job in self.running if job not in paused)
        chunks: list[Chunk] = []
        budget = self._step_tokens
        # A job is admitted only into spare budget, so decoding jobs always precede a prefill.
        while budget > 0:
            admitted = not candidates
            job = self._admit() if admitted else candidates.popleft()
            if job is None:
                break
            end = min(len(job.tokens), job.computed + budget)
            chunks.append(Chunk(job, job.computed, end, admitted))
            budget -= end - job.computed
        return chunks

    def commit(self, chunk: Chunk) -> None:
        """Record that a chunk is in the cache, and offer the pages that it filled for reuse."""
        job = chunk.job
        job.computed = chunk.end
        self._extend_digests(job)
        for index in range(chunk.start // self._page_size, chunk.end // self._page_size):
            self.pool.publish(job.pages[index], job.digests[index])

    def _grow_running(self) -> None:
        index = 0
        while index < len(self.running):
            job = self.running[index]
            pages = self.pool.acquire(self._pages_needed(job) - len(job.pages))
            if pages is None:
                youngest = self.running[-1]
                self._evict(youngest)
                self.waiting.appendleft(youngest)
                self.preemptions += 1
            else:
                job.pages += pages
                index += 1

    def _admit(self) -> Job | None:
        if not self.waiting or not self._free_slots:
            return None
        job = self.waiting[0]
        self._extend_digests(job)
        # The last token is always computed: its logits are not cached.
        reusable = len(job.tokens) - 1 if job.reuse_limit is None else job.reuse_limit
        shared = self.pool.longest_prefix(job.digests[: reusable // self._page_size])
        # Room for the whole prompt is taken at once, so that prefills never preempt each other.
        pages = self.pool.acquire(self._pages_needed(job) - len(shared), shared)
        if pages is None:
            return None
        job.pages, job.computed = pages, len(shared) * self._page_size
        job.slot = self._free_slots.pop()
        self.running.append(self.waiting.popleft())
        return job

    def _evict(self, job: Job) -> None:
        self.running.remove(job)
        self.pool.release(job.pages)
        self._free_slots.append(job.slot)
        job.pages, job.computed, job.slot = [], 0, -1

    def _pages_needed(self, job: Job) -> int:
        return -(-len(job.tokens) // self._page_size)

    def _extend_digests(self, job: Job) -> None:
        size = self._page_size
        for index in range(len(job.digests), len(job.tokens) // size):
            previous = job.digests[-1] if job.digests else b""
            job.digests.append(page_digest(previous, job.tokens[index * size : (index + 1) * size]))
