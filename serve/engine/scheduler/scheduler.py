"""Continuous batching: which tokens each step computes, with chunked prefill and preemption."""

import itertools
from array import array
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Sized
from typing import NamedTuple

from callwright.serve.engine.scheduler.block_manager import BlockManager
from callwright.serve.engine.scheduler.prefix_cache import PrefixCache, PrefixHit
from callwright.serve.engine.scheduler.snapshots import Snapshots
from callwright.serve.engine.sequence import SequenceState

ON_DEVICE = -1
"""Stands for a draft token that only the device knows so far."""


class Chunk(NamedTuple):
    """The tokens `seq.tokens[start:end]`, for one step. Decoding is a chunk of one token."""

    seq: SequenceState
    start: int
    end: int
    admitted: bool = False
    """The sequence has just been given its slot, which still holds another's state."""
    restore_from: int | None = None
    """On admission, the slot to copy its recurrent state from."""
    drafts: Sequence[int] = ()
    """Draft tokens. They run through the model after the others, and are not committed."""
    in_flight: Sequence[int] | None = None
    """With asynchronous scheduling, the draft tokens of the step that is still running. The device
    moves this chunk past those that are accepted."""

    @property
    def size(self) -> int:
        """Its tokens. While draft tokens are in flight, this is an upper bound."""
        return self.end - self.start + len(self.drafts) + len(self.in_flight or ())

    @property
    def is_last(self) -> bool:
        """Whether it reaches the end of the sequence, so that a token is sampled after it."""
        return self.end == len(self.seq.tokens)


class Scheduler:
    """Decoding goes first, and prompts share the rest of each step's tokens.

    When pages run out, the sequence that was admitted last is preempted.
    """

    def __init__(
        self,
        *,
        page_count: int,
        page_size: int,
        max_batch: int,
        step_tokens: int,
        snapshots: Snapshots | None = None,
        is_ready: Callable[[SequenceState, int], bool] = lambda seq, start: True,
        on_preempt: Callable[[SequenceState], None] = lambda seq: None,
    ) -> None:
        """`snapshots` is for a model with recurrent state.

        `is_ready` says whether a sequence can run from a position. If not, others overtake it.
        """
        self.blocks = BlockManager(page_count)
        self.waiting: deque[SequenceState] = deque()
        self.running: list[SequenceState] = []  # oldest first
        self.preemptions = 0
        self.is_draining = False  # if so, no new request starts
        self._prefixes = PrefixCache(self.blocks, page_size, snapshots)
        self._is_recurrent = snapshots is not None
        self._is_ready, self._on_preempt = is_ready, on_preempt
        self._page_size, self._step_tokens, self._max_batch = page_size, step_tokens, max_batch
        self._free_slots = list(range(max_batch))

    def add(self, seq: SequenceState) -> None:
        # Only whole pages are shared, so a snapshot is taken only where a page ends.
        places = seq.boundaries if self._is_recurrent else ()
        seq.boundaries = {place - place % self._page_size for place in places}
        self.waiting.append(seq)

    def fork(self, parent: SequenceState, child: SequenceState, position: int) -> bool:
        """Start a waiting sequence on a running one's first tokens, if there is room now.

        The full pages are shared. The caller copies the rest.
        """
        shared = parent.pages[: position // self._page_size]
        fresh = self._pages_for(len(child.tokens)) - len(shared)
        if not self._free_slots or (pages := self.blocks.acquire(fresh, shared)) is None:
            return False
        self._start(child, pages, position)
        return True

    def can_fork_at(self, parent: SequenceState, position: int) -> bool:
        """Keys and values can be cut back to a position, but recurrent state cannot."""
        return parent.computed == position or (
            parent.computed > position and not self._is_recurrent
        )

    def clear(self) -> None:
        """Forget all that the cache holds. The running sequences will be computed again."""
        for seq in self.running[::-1]:
            self._preempt(seq)
        self._prefixes.clear()

    def remove(self, seq: SequenceState) -> None:
        if seq in self.running:
            self._release(seq)
        else:
            self.waiting.remove(seq)

    def failed(self) -> list[SequenceState]:
        """Those whose set-up has failed, among the running and the next in line."""
        next_in_line = itertools.islice(self._line(), self._max_batch)
        return [seq for seq in itertools.chain(self.running, next_in_line) if seq.error]

    def schedule(self, paused: Collection[SequenceState] = ()) -> list[Chunk]:
        """The next step's chunks. Paused sequences keep their slots and pages, and get none."""
        self._grow_or_preempt()
        wanted = {seq: len(seq.tokens) - seq.computed for seq in self.running if seq not in paused}
        decoding = [seq for seq, count in wanted.items() if count <= 1 + seq.replay_count]
        chunks, budget = [], self._step_tokens
        for seq in decoding:
            if count := min(wanted.pop(seq), budget):
                chunks.append(Chunk(seq, seq.computed, seq.computed + count))
                budget -= count
        for seq, hit in self._admissible():
            wanted[seq] = len(seq.tokens) - len(hit.pages) * self._page_size
        chunks += self._schedule_prefills(wanted, budget)
        if not chunks:
            self._make_room()
        return chunks

    def commit(self, chunk: Chunk) -> int | None:
        """Record that a chunk is in the cache. Returns a slot to snapshot its state to, if any."""
        chunk.seq.computed = chunk.end
        return self._prefixes.insert(chunk.seq, chunk.start, chunk.end)

    def reserve(self, seq: SequenceState, length: int) -> bool:
        """Give a sequence pages for so many tokens, if that preempts no other."""
        if len(seq.pages) * self._page_size >= length:
            return True
        seq.pages.extend(self.blocks.acquire(self._pages_for(length) - len(seq.pages)) or ())
        return len(seq.pages) * self._page_size >= length

    def schedule_next(
        self, chunks: Sequence[Chunk], drafts: Mapping[int, Sequence[int]], paused: Sized
    ) -> list[Chunk]:
        """The step after these chunks, before their tokens are known, if it will only decode."""
        are_all = len(chunks) + len(paused) >= len(self.running)
        if not are_all or not all(one.seq.max_drafts for one in chunks) or any(self._admissible()):
            return []
        following = [
            Chunk(one.seq, one.end, one.end + 1, in_flight=drafts[row])
            for row, one in enumerate(chunks)
        ]
        has_room = all(self.reserve(one.seq, one.start + one.size) for one in following)
        return following if has_room else []

    def resolve(self, chunk: Chunk, accepted: int, drafts: Sequence[int]) -> Chunk:
        """A chunk from `schedule_next`, once it is known how many draft tokens were accepted."""
        start = chunk.start if self._is_recurrent else chunk.start + accepted
        return Chunk(chunk.seq, start, chunk.end + accepted, drafts=drafts)

    def spare_rows(self, requests: int) -> int:
        """Each draft token takes a row of logits, so a full batch has room for none."""
        return self._max_batch - requests

    def add_drafts(
        self, chunks: Sequence[Chunk], propose: Callable[[Chunk], Sequence[int]]
    ) -> list[Chunk]:
        """As many draft tokens as there are rows, tokens and free pages for."""
        tokens = sum(chunk.size for chunk in chunks)
        spare, extended = min(self.spare_rows(len(chunks)), self._step_tokens - tokens), []
        for chunk in chunks:
            seq, end = chunk.seq, chunk.start + chunk.size
            drafts = propose(chunk)[:spare] if spare else ()
            if chunk.in_flight is None:
                drafts = drafts[: self._max_accepted(seq)]
            self.reserve(seq, end + len(drafts))
            drafts = drafts[: len(seq.pages) * self._page_size - end]
            extended.append(chunk._replace(drafts=drafts))
            spare -= len(drafts)
        return extended

    def verifiable(self, chunk: Chunk) -> Sequence[int]:
        """Those of a chunk's draft tokens that could be accepted."""
        return chunk.drafts and chunk.seq.verifiable(chunk.drafts[: self._max_accepted(chunk.seq)])

    def accept_drafts(self, seq: SequenceState, count: int) -> None:
        """Their KV is in the cache already. Recurrent state must replay them in the next step."""
        if self._is_recurrent:
            seq.replay_count = count
        elif count:
            self.commit(Chunk(seq, seq.computed, seq.computed + count))

    def _schedule_prefills(self, wanted: Mapping[SequenceState, int], budget: int) -> list[Chunk]:
        """Half the budget is kept for the oldest prompt. The rest goes to the shortest first."""
        if not wanted:
            return []
        oldest, chunks = min(wanted, key=lambda seq: seq.id), []
        kept = min(wanted[oldest], -(-budget // 2))
        for seq in sorted(wanted, key=lambda seq: (wanted[seq], seq.id)):
            if seq is oldest:
                kept = 0
            if budget <= kept:
                continue
            hit = None
            if seq.slot < 0:
                # An admission earlier in this step may have taken its pages, or share its prefix.
                if not (hit := self._check_admission(seq)):
                    continue
                self._admit(seq, hit)
            end = self._chunk_end(seq, budget - kept)
            chunks.append(Chunk(seq, seq.computed, end, bool(hit), hit.snapshot if hit else None))
            budget -= end - seq.computed
        return chunks

    def _max_accepted(self, seq: SequenceState) -> int:
        """A replay that crossed the end of a page would miss the snapshot that is taken there."""
        return -(len(seq.tokens) + 1) % self._page_size if self._is_recurrent else self._step_tokens

    def _chunk_end(self, seq: SequenceState, budget: int) -> int:
        """Snapshots are taken between steps, so a prefill stops at boundaries and page ends."""
        forks = seq.twins.values() if self._is_recurrent else ()
        stops = (place for place in (*seq.boundaries, *forks) if place > seq.computed)
        end = min(len(seq.tokens), seq.computed + budget, *stops)
        edge = end - end % self._page_size
        return edge if self._is_recurrent and seq.computed < edge and end < len(seq.tokens) else end

    def _grow_or_preempt(self) -> None:
        index = 0
        while index < len(self.running):
            if self.reserve(self.running[index], len(self.running[index].tokens)):
                index += 1
            else:
                self._preempt(self.running[-1])
                self.preemptions += 1

    def _make_room(self) -> None:
        """Sequences that wait for a caller or for a partner must not keep the oldest one out."""
        first = min(self._line(), key=lambda seq: seq.id, default=None)
        if first is None:
            return
        idle = [
            seq
            for seq in self.running
            if seq.group[0].proposal or (len(seq.group) > 1 and seq.id > first.id)
        ]
        if idle and not first.error and self._is_ready(first, 0):
            self._preempt(idle[-1])
            self.preemptions += 1
        if idle or len(first.group) > 1:
            self.waiting.remove(first)
            self.waiting.appendleft(first)

    def _preempt(self, seq: SequenceState) -> None:
        self._on_preempt(seq)
        self._release(seq)
        self.waiting.appendleft(seq)

    def _line(self) -> Iterator[SequenceState]:
        """The waiting sequences that want to run."""
        for seq in self.waiting:
            if not seq.group[0].proposal and (not self.is_draining or seq.has_started):
                yield seq

    def _admissible(self) -> Iterator[tuple[SequenceState, PrefixHit]]:
        for seq in itertools.islice(self._line(), len(self._free_slots)):
            if hit := self._check_admission(seq):
                yield seq, hit

    def _check_admission(self, seq: SequenceState) -> PrefixHit | None:
        """The sequence's hit in the prefix cache, if it can start now."""
        # Pages for the whole prompt are taken at once, so that prefills never preempt each other.
        pages, first = self._pages_for(len(seq.tokens)), next(self._line())
        if seq is not first:
            # Those that overtake the first in line must leave room for it, or it could starve.
            taken = sum(len(one.pages) for one in self.running if one.id > first.id)
            if pages + taken + self._pages_for(len(first.tokens)) > self.blocks.page_count:
                return None
        if self._prefixes.is_being_computed(seq, self.running):
            return None
        hit = self._prefixes.match(seq)
        has_room = self.blocks.can_acquire(pages - len(hit.pages), hit.pages)
        return hit if has_room and self._is_ready(seq, len(hit.pages) * self._page_size) else None

    def _admit(self, seq: SequenceState, hit: PrefixHit) -> None:
        pages = self.blocks.acquire(self._pages_for(len(seq.tokens)) - len(hit.pages), hit.pages)
        self._start(seq, pages or (), len(hit.pages) * self._page_size)
        self._prefixes.touch(seq, hit)

    def _start(self, seq: SequenceState, pages: Sequence[int], computed: int) -> None:
        seq.pages, seq.computed, seq.slot = array("i", pages), computed, self._free_slots.pop()
        if seq.cached_tokens is None:
            seq.cached_tokens = min(computed, len(seq.request.prompt))
        self.waiting.remove(seq)
        self.running.append(seq)

    def _release(self, seq: SequenceState) -> None:
        self.running.remove(seq)
        self.blocks.release(seq.pages)
        self._free_slots.append(seq.slot)
        seq.pages, seq.computed, seq.slot = array("i"), 0, -1
        seq.image_features.clear()

    def _pages_for(self, length: int) -> int:
        return -(-length // self._page_size)
