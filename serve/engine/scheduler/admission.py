"""Which requests run: who starts, in which pool, and who is preempted to make room."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from callwright.serve.engine.scheduler.fairness import (
    PrefillTurns,
    WaitingLine,
    has_overtaken,
    least_deserving,
    outranked_by,
)
from callwright.serve.engine.scheduler.pool import CachePool
from callwright.serve.engine.scheduler.prefix_cache import PrefixHit
from callwright.serve.engine.sequence import SequenceState


class Placement(NamedTuple):
    pool: CachePool
    hit: PrefixHit


class _PreemptionPlan(NamedTuple):
    """A waiting sequence has no room, but would have if some of these were preempted."""

    seq: SequenceState
    placement: Placement
    victims: list[SequenceState]


class Admission:
    """Coupled sequences start one straight after another, and are preempted together."""

    def __init__(
        self,
        pools: Sequence[CachePool],
        step_tokens: int,
        is_ready: Callable[[SequenceState, int], bool] = lambda seq, start: True,
        on_preempt: Callable[[SequenceState], None] = lambda seq: None,
    ) -> None:
        """`is_ready` says whether a sequence can run from a position. If not, others overtake."""
        self.pools, self.waiting = pools, WaitingLine()
        self.running: list[SequenceState] = []  # oldest first
        self.unforked: dict[SequenceState, SequenceState] = {}
        """Sequences that wait to be forked, each with the parent whose prefill it will share."""
        self.preemptions = 0
        self.is_draining = False  # if so, no new request starts
        self._step_tokens, self._is_ready, self._on_preempt = step_tokens, is_ready, on_preempt
        self._page_size, self._is_recurrent = pools[0].page_size, pools[0].snapshots is not None
        self._max_batch = sum(len(pool.free_slots) for pool in pools)
        self._hosts = [pool.host for pool in pools if pool.host]
        self._tickets, self._prefill_turns = itertools.count(), PrefillTurns()
        self._next_up: list[SequenceState] = []  # none may overtake these

    @property
    def queued(self) -> list[SequenceState]:
        """All that have yet to run. It is safe from other threads."""
        return [*self.waiting, *self.unforked.copy()]

    @property
    def used_pages(self) -> int:
        return sum(pool.blocks.page_count - pool.blocks.free_count for pool in self.pools)

    def add(self, seq: SequenceState) -> None:
        # Only whole pages are shared, so a snapshot is taken only where a page ends.
        places = seq.boundaries if self._is_recurrent else ()
        seq.boundaries = {place - place % self._page_size for place in places}
        self._join_line(seq)

    def fork(self, parent: SequenceState, child: SequenceState, position: int) -> bool:
        """Start a waiting sequence on a running one's first tokens, if there is room now.

        The full pages are shared. The caller copies the rest.
        """
        pool = self.pools[parent.rank]
        shared = parent.pages[: position // pool.page_size]
        if has_room := self._start(child, pool, shared, position):
            pool.before_writing(child.pages[len(shared) : len(shared) + 1])
        return has_room

    def remove(self, seq: SequenceState) -> None:
        if seq.slot >= 0:
            self._release(seq)
        else:
            self._leave_line(seq)

    def clear(self) -> None:
        """Forget all that the cache holds. The running sequences will be computed again."""
        while self.running:
            self._preempt(self.running[-1])
        for pool in self.pools:
            pool.clear()

    def failed(self) -> list[SequenceState]:
        """Those whose set-up has failed, among the running and the next in line."""
        next_in_line = itertools.islice(self._line(), self._max_batch)
        return [seq for seq in itertools.chain(self.running, next_in_line) if seq.error]

    def reserve(self, seq: SequenceState, length: int) -> bool:
        """Give a sequence pages for so many tokens, if that preempts no other."""
        return self.pools[seq.rank].reserve(seq, length)

    def advance_host_caches(self) -> None:
        for host in self._hosts:
            host.advance()
            if (owner := host.fetched_for) and owner not in dict(self._admissible()):
                host.end_fetch(owner)  # its pages must not keep others out

    def _grow_or_preempt(self) -> None:
        for seq in list(self.running):
            while seq.slot >= 0 and not self.reserve(seq, len(seq.tokens)):
                self._preempt(least_deserving(self.pools[seq.rank].running))
                self.preemptions += 1

    def _carry_out(self, plan: _PreemptionPlan | None) -> None:
        """Preempt no more of the victims than it must."""
        if plan:
            seq, (pool, hit), victims = plan
            while not pool.has_room(seq, hit):
                self._preempt(victims.pop(0))
                self.preemptions += 1
            self._next_up = self._next_up or [seq]

    def _plan_to_preempt_outranked(self) -> _PreemptionPlan | None:
        """For any client's next request."""
        if self._pinned():
            return None
        for queue in self.waiting.by_client():
            if (seq := next(filter(self.wants_to_run, queue), None)) and (
                plan := self._plan_to_preempt(list(outranked_by(seq, self.running)), seq)
            ):
                return plan
        return None

    def _plan_to_preempt_idle(self) -> _PreemptionPlan | None:
        """For the first in line. The victims are the sequences that wait for their caller."""
        idle = [seq for seq in reversed(self.running) if seq.group[0].proposal]
        first = next(self._line(), None)
        return self._plan_to_preempt(idle, first) if first else None

    def _plan_to_preempt(
        self, others: list[SequenceState], seq: SequenceState
    ) -> _PreemptionPlan | None:
        # A fetch holds pages only for a moment.
        if not others or seq.error or any(host.pending() for host in self._hosts):
            return None
        placements = [Placement(pool, pool.prefixes.match(seq)) for pool in self.pools]
        if any(pool.has_room(seq, hit) for pool, hit in placements):
            return None
        for pool, hit in placements:
            own, start = [one for one in others if one.rank == pool.rank], len(hit.pages)
            if pool.has_room(seq, hit, own) and self._is_ready(seq, start * pool.page_size):
                return _PreemptionPlan(seq, Placement(pool, hit), own)
        return None

    def wants_to_run(self, seq: SequenceState) -> bool:
        return not seq.group[0].proposal and (not self.is_draining or seq.has_started)

    def _pinned(self) -> list[SequenceState]:
        """Those that none may overtake for now."""
        return list(filter(self.wants_to_run, self._next_up))

    def _line(self) -> Iterator[SequenceState]:
        """The waiting sequences that want to run, in the order that they should."""
        return filter(self.wants_to_run, self._pinned() or self.waiting.in_turn(self.running))

    def _admissible(self) -> Iterator[tuple[SequenceState, Placement]]:
        for seq in itertools.islice(self._line(), self._max_batch - len(self.running)):
            if placement := self._placement(seq):
                yield seq, placement

    def _placement(self, seq: SequenceState) -> Placement | None:
        """Where a sequence can start now. If its prefix is in host memory, that is fetched."""
        if (pinned := self._pinned()) and seq not in pinned:
            return None
        cached: dict[CachePool, tuple[PrefixHit, int]] = {}
        for pool in self.pools:
            if self._leaves_room(seq, pool) and pool.has_room(seq, hit := pool.prefixes.match(seq)):
                cached[pool] = hit, pool.cached_pages(seq, hit)
        if not cached:
            return None

        def cost(pool: CachePool) -> tuple[int, int]:
            """A running request weighs as much as a step of prefill."""
            saved = cached[pool][1] * pool.page_size
            return len(pool.running) * self._step_tokens - saved, -pool.blocks.free_count

        hit, pages = cached[pool := min(cached, key=cost)]
        if pool.prefixes.is_being_computed(seq, pool.running):
            return None
        if pool.host and pages > len(hit.pages):
            pool.host.fetch(seq, pool.prefixes.reusable_hashes(seq)[:pages])
            return None
        return Placement(pool, hit) if self._is_ready(seq, pages * pool.page_size) else None

    def _leaves_room(self, seq: SequenceState, chosen: CachePool) -> bool:
        """Those that overtake the first in line must leave room for it, or it could starve."""
        if (first := next(self._line())) is seq:
            return True

        def needed(pool: CachePool) -> int:
            taken = sum(len(one.pages) for one in pool.running if has_overtaken(one, first))
            own = pool.pages_for(len(seq.tokens)) if pool is chosen else 0
            return taken + own + pool.pages_for(len(first.tokens))

        return any(needed(pool) <= pool.blocks.page_count for pool in self.pools)

    def _admit(self, seq: SequenceState, placement: Placement) -> None:
        pool, hit = placement
        self._start(seq, pool, hit.pages, len(hit.pages) * pool.page_size)
        pool.prefixes.touch(seq, hit)
        self._next_up = [one for one in seq.group if one.slot < 0]

    def _start(
        self, seq: SequenceState, pool: CachePool, shared: Sequence[int], computed: int
    ) -> bool:
        if has_room := pool.start(seq, shared, computed):
            if seq.cached_tokens is None:
                seq.cached_tokens = min(computed, len(seq.request.prompt))
                seq.started_at = time.monotonic()
            self._leave_line(seq)
            self.running.append(seq)
            seq.ticket = next(self._tickets)
        return has_room

    def _join_line(self, seq: SequenceState) -> None:
        self.waiting.add(seq)
        seq.ticket = next(self._tickets)

    def _leave_line(self, seq: SequenceState) -> None:
        self.waiting.remove(seq)
        self._next_up = [one for one in self._next_up if one is not seq]
        for host in self._hosts:
            host.end_fetch(seq)

    def _preempt(self, seq: SequenceState) -> None:
        self._next_up = [one for one in self._next_up if one not in seq.group]
        for one in seq.group:
            if one.slot >= 0:
                self._on_preempt(one)
                self._release(one)
                self._join_line(one)

    def _release(self, seq: SequenceState) -> None:
        self.running.remove(seq)
        self.pools[seq.rank].release(seq)
        seq.image_features.clear()
