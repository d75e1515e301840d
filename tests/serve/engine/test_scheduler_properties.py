"""Whatever arrives, is cancelled or is accepted, each sequence reads only its own past, and no page
or slot is lost or given out twice."""

import itertools
from collections import Counter, deque
from concurrent.futures import Future

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from callwright.serve.engine.scheduler.pool import CachePool
from callwright.serve.engine.scheduler.scheduler import Scheduler
from tests.serve.engine.test_scheduler import PAGE, sequence

PAGES, SLOTS, STEP_TOKENS = 8, 3, 8
ENTRY_BYTES = {"page": 2, "snapshot": 3}


class Memory:
    """One rank's device and host. An entry holds the salt and the tokens that led up to it."""

    def __init__(self):
        self.device = {"page": {}, "snapshot": {SLOTS: None}}
        self.host, self.staged = {}, deque()

    def save(self, keys, indices):
        self.host |= {key: self.device[key[0]][at] for key, at in zip(keys, indices, strict=True)}

    def stage(self, keys):
        self.staged.append([self.host[key] for key in keys])
        (future := Future()).set_result(None)
        return future

    def load(self, kind, indices):
        self.device[kind].update(zip(indices, self.staged.popleft(), strict=False))

    def drop(self, keys):
        for key in keys:
            self.host.pop(key, None)

    def run(self, chunk, is_recurrent):
        seq, pages, states = chunk.seq, *self.device.values()

        def past(end):
            return seq.salt, *seq.tokens[:end]

        for start, page in zip(range(0, chunk.start, PAGE), seq.pages, strict=False):
            end = min(start + PAGE, chunk.start)
            assert pages[page][: end + 1] == past(end)
        self.write(seq, chunk.start, chunk.end)
        if is_recurrent:
            source = seq.slot % SLOTS if chunk.restore_from is None else chunk.restore_from
            assert states[source] == (past(chunk.start) if chunk.start else None)
            states[seq.slot % SLOTS] = past(chunk.end)

    def write(self, seq, start, end):
        for position in range(start, end):
            self.device["page"][seq.pages[position // PAGE]] = seq.salt, *seq.tokens[: position + 1]


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(
        snapshots=st.none() | st.integers(0, 3),
        ranks=st.integers(1, 2),
        host_bytes=st.sampled_from([0, 7, 100]),
    )
    def start(self, snapshots, ranks, host_bytes):
        sizes = {"page_count": PAGES, "page_size": PAGE, "slot_count": SLOTS}
        pools = [CachePool(**sizes, snapshot_count=snapshots, rank=one) for one in range(ranks)]
        self.memories, self.host_bytes = [Memory() for _ in pools], host_bytes
        for pool, memory in zip(pools, self.memories, strict=True):
            if host_bytes:
                pool.add_host_cache(memory, host_bytes, ENTRY_BYTES)
        self.scheduler, self.is_recurrent = Scheduler(pools, STEP_TOKENS), snapshots is not None
        self.open, self.ids = [], itertools.count()

    @rule(
        theme=st.integers(7, 9),
        shared=st.integers(0, 20),
        own=st.lists(st.integers(0, 1), min_size=1, max_size=8),
        more=st.integers(1, 12),
        client=st.sampled_from("ab"),
        priority=st.integers(0, 1),
    )
    def submit(self, theme, shared, own, more, client, priority):
        fields = {"client": client, "cache_salt": client, "priority": priority}
        seq = sequence(next(self.ids), [theme] * shared + own, boundaries={shared}, **fields)
        seq.max_length = min(len(seq.tokens) + more, PAGES * PAGE)
        self.open.append(seq)
        self.scheduler.add(seq)

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def cancel(self, data):
        self.scheduler.remove(self.open.pop(data.draw(st.integers(0, len(self.open) - 1))))

    @precondition(lambda self: self.open)
    @rule(steps=st.integers(1, 16), drafts=st.integers(0, 3), accepted=st.integers(0, 3))
    def run(self, steps, drafts, accepted):
        for _ in range(steps):
            for _ in range(PAGES):  # a fetch takes a few steps
                self.scheduler.advance_host_caches()
                if (chunks := self.scheduler.schedule()) or not self.scheduler.pending_fetches():
                    break
            assert bool(chunks) == bool(self.open), "it stalled"
            if all(chunk.is_last and chunk.size == 1 for chunk in chunks):
                chunks = self.scheduler.add_drafts(chunks, lambda chunk: [0] * drafts)
            self.scheduler.before_running(chunks)
            for rank, memory in enumerate(self.memories):
                own = [chunk for chunk in chunks if chunk.seq.rank == rank]
                assert sum(chunk.size for chunk in own) <= STEP_TOKENS
                for chunk in own:
                    assert chunk.start + chunk.size <= len(chunk.seq.pages) * PAGE
                    memory.run(chunk, self.is_recurrent)
            for chunk in chunks:
                self._finish(chunk, min(accepted, len(chunk.drafts)))

    def _finish(self, chunk, accepted):
        seq, memory = chunk.seq, self.memories[chunk.seq.rank]
        if (slot := self.scheduler.commit(chunk)) is not None:
            memory.device["snapshot"][slot] = memory.device["snapshot"][seq.slot % SLOTS]
        if chunk.is_last:
            seq.tokens += [0] * (1 + accepted)
            memory.write(seq, chunk.end, chunk.end + accepted)
            self.scheduler.accept_drafts(seq, accepted)
        if len(seq.tokens) >= seq.max_length:
            self.scheduler.remove(seq)
            self.open.remove(seq)

    @invariant()
    def pages_are_conserved(self):
        holders = Counter((seq.rank, page) for seq in self.open for page in seq.pages)
        if not self.host_bytes or not self.scheduler.waiting:  # a fetch holds some too
            assert len(holders) == self.scheduler.used_pages
        for seq in self.open:
            assert all(holders[seq.rank, page] == 1 for page in seq.pages[seq.computed // PAGE :])

    @invariant()
    def slots_are_conserved(self):
        held = [seq.slot for seq in self.scheduler.running]
        free = [slot for pool in self.scheduler.pools for slot in pool.free_slots]
        assert sorted(held + free) == list(range(SLOTS * len(self.memories)))

    @invariant()
    def the_host_holds_no_more_than_it_may(self):
        for memory in self.memories:
            assert sum(ENTRY_BYTES[kind] for kind, _ in memory.host) <= self.host_bytes

    @invariant()
    def no_sequence_is_lost(self):
        assert Counter([*self.scheduler.running, *self.scheduler.waiting]) == Counter(self.open)


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(derandomize=True, deadline=None, max_examples=200, database=None)
