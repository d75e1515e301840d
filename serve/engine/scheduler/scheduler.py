"""Continuous batching: which tokens each step computes, with chunked prefill and preemption."""

from collections.abc import Callable, Collection, Mapping, Sequence, Sized
from concurrent.futures import Future
from typing import Any, NamedTuple

from callwright.serve.engine.scheduler.admission import Admission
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


class Scheduler(Admission):
    """Decoding goes first, and prompts share the rest of each pool's tokens in a step."""

    def can_fork_at(self, parent: SequenceState, position: int) -> bool:
        """Keys and values can be cut back to a position, but recurrent state cannot."""
        return parent.computed == position or (
            parent.computed > position and not self._is_recurrent
        )

    def schedule(self, paused: Collection[SequenceState] = ()) -> list[Chunk]:
        """The next step's chunks. Paused sequences keep their slots and pages, and get none."""
        self._grow_or_preempt()
        self._carry_out(self._plan_to_preempt_outranked())
        wanted = {seq: len(seq.tokens) - seq.computed for seq in self.running if seq not in paused}
        decoding = [seq for seq, count in wanted.items() if count <= 1 + seq.replay_count]
        chunks, budgets = [], [self._step_tokens] * len(self.pools)
        for seq in decoding:
            if count := min(wanted.pop(seq), budgets[seq.rank]):
                chunks.append(Chunk(seq, seq.computed, seq.computed + count))
                budgets[seq.rank] -= count
        chunks += self._schedule_prefills(wanted, budgets)
        if not chunks:
            self._carry_out(self._plan_to_preempt_idle())
        return chunks

    def before_running(self, chunks: Sequence[Chunk]) -> None:
        """Save any evicted prefix that the chunks would overwrite. MTP writes a little further."""
        for chunk in chunks if self._hosts else ():
            first, last = (
                one // self._page_size for one in (chunk.start, chunk.start + chunk.size)
            )
            self.pools[chunk.seq.rank].before_writing(chunk.seq.pages[first : last + 2])

    def pending_fetches(self) -> list[Future[Any]]:
        return [future for host in self._hosts for future in host.pending()]

    def commit(self, chunk: Chunk) -> int | None:
        """Record that a chunk is in the cache. Returns a slot to snapshot its state to, if any."""
        chunk.seq.computed = chunk.end
        return self.pools[chunk.seq.rank].prefixes.insert(chunk.seq, chunk.start, chunk.end)

    def schedule_next(
        self, chunks: Sequence[Chunk], drafts: Mapping[int, Sequence[int]], paused: Sized
    ) -> list[Chunk]:
        """The step after these chunks, before their tokens are known, if it will only decode."""
        are_all = len(chunks) + len(paused) >= len(self.running)
        if not are_all or not all(one.seq.max_drafts for one in chunks):
            return []
        if any(self._admissible()) or self._plan_to_preempt_outranked():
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
        spare = min(self.spare_rows(len(chunks)), max(self._step_tokens - tokens, 0))
        extended = []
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

    def _schedule_prefills(
        self, wanted: dict[SequenceState, int], budgets: list[int]
    ) -> list[Chunk]:
        """Half a budget is kept for the prompt whose turn it is. The rest goes shortest first."""
        ranks = {seq: seq.rank for seq in wanted}
        for seq, (pool, found) in self._admissible():
            cached = len(found.pages) * self._page_size
            wanted[seq], ranks[seq] = len(seq.tokens) - cached, pool.rank
        if not wanted:
            return []
        favoured, chunks = self._prefill_turns.next_of(wanted), []
        kept = min(wanted[favoured], -(-budgets[ranks[favoured]] // 2))
        budgets[ranks[favoured]] -= kept
        for seq in sorted(wanted, key=lambda seq: (wanted[seq], seq.id)):
            if seq is favoured:
                budgets[ranks[seq]] += kept
            hit = None
            if seq.slot < 0:
                # An admission earlier in this step may have taken its pages, or share its prefix.
                placement = self._placement(seq) if any(budgets) else None
                if not placement or not budgets[placement.pool.rank]:
                    continue
                self._admit(seq, placement)
                hit = placement.hit
            if budgets[seq.rank]:
                end = self._chunk_end(seq, budgets[seq.rank])
                chunks.append(
                    Chunk(seq, seq.computed, end, bool(hit), hit.snapshot if hit else None)
                )
                budgets[seq.rank] -= end - seq.computed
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
