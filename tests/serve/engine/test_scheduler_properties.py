"""Whatever arrives, is cancelled or is accepted, no page or slot is lost or given out twice."""

from collections import Counter

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from callwright.serve.engine.scheduler.scheduler import Scheduler
from callwright.serve.engine.scheduler.snapshots import Snapshots
from tests.serve.engine.test_scheduler import PAGE, sequence

PAGES, SLOTS, STEP_TOKENS = 8, 3, 8


class SchedulerMachine(RuleBasedStateMachine):
    @initialize(snapshot_count=st.none() | st.integers(0, 3))
    def start(self, snapshot_count):
        spare = range(SLOTS + 1, SLOTS + 1 + (snapshot_count or 0))
        self.scheduler = Scheduler(
            page_count=PAGES,
            page_size=PAGE,
            max_batch=SLOTS,
            step_tokens=STEP_TOKENS,
            snapshots=None if snapshot_count is None else Snapshots(SLOTS, spare),
        )
        self.open = []

    @rule(shared=st.integers(0, 12), own=st.lists(st.integers(0, 1), min_size=1, max_size=8))
    def submit(self, shared, own):
        self.open.append(sequence(len(self.open), [7] * shared + own, boundaries={shared}))
        self.scheduler.add(self.open[-1])

    @precondition(lambda self: self.open)
    @rule(data=st.data())
    def cancel(self, data):
        self.scheduler.remove(self.open.pop(data.draw(st.integers(0, len(self.open) - 1))))

    @precondition(lambda self: self.open)
    @rule(steps=st.integers(1, 8), drafts=st.integers(0, 3), accepted=st.integers(0, 3))
    def run(self, steps, drafts, accepted):
        for _ in range(steps):
            chunks = self.scheduler.schedule()
            assert bool(chunks) == bool(self.open), "it stalled"
            if all(chunk.is_last and chunk.size == 1 for chunk in chunks):
                chunks = self.scheduler.add_drafts(chunks, lambda chunk: [0] * drafts)
            assert sum(chunk.size for chunk in chunks) <= STEP_TOKENS
            for chunk in chunks:
                assert chunk.start + chunk.size <= len(chunk.seq.pages) * PAGE
                self._finish(chunk, min(accepted, len(chunk.drafts)))

    def _finish(self, chunk, accepted):
        seq = chunk.seq
        self.scheduler.commit(chunk)
        if chunk.is_last:
            seq.tokens += [0] * (1 + accepted)
            self.scheduler.accept_drafts(seq, accepted)
        if len(seq.tokens) >= PAGES * PAGE:
            self.scheduler.remove(seq)
            self.open.remove(seq)

    @invariant()
    def pages_are_conserved(self):
        holders = Counter(page for seq in self.open for page in seq.pages)
        assert len(holders) + self.scheduler.blocks.free_count == PAGES
        for seq in self.open:
            assert all(holders[page] == 1 for page in seq.pages[seq.computed // PAGE :])

    @invariant()
    def slots_are_conserved(self):
        held = [seq.slot for seq in self.scheduler.running]
        assert sorted(held + self.scheduler._free_slots) == list(range(SLOTS))

    @invariant()
    def no_sequence_is_lost(self):
        assert Counter([*self.scheduler.running, *self.scheduler.waiting]) == Counter(self.open)


TestScheduler = SchedulerMachine.TestCase
TestScheduler.settings = settings(derandomize=True, deadline=None, max_examples=60, database=None)
