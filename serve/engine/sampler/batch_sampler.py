"""Samples a step: a token for each request, and one more for each draft token that is accepted."""

import dataclasses
import functools
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import jax

from callwright.sampling.context import Phase
from callwright.sampling.state import key_of
from callwright.serve.engine.constraint import ConstraintState
from callwright.serve.engine.runner.worker import ForwardPass
from callwright.serve.engine.sampler.masks import MaskWorkers
from callwright.serve.engine.sampler.slot_sampler import SampleRow, SlotSampler
from callwright.serve.engine.scheduler.scheduler import Chunk
from callwright.serve.engine.sequence import SequenceState


class PendingSample:
    """One call of the sampler: `add` each sequence, `dispatch` them together, then `wait`."""

    def __init__(self, sampler: SlotSampler) -> None:
        self.sequences: list[SequenceState] = []
        self.drafts: dict[int, Sequence[int]] = {}  # those being verified, by chunk
        self._sampler = sampler
        self._rows: dict[int, SampleRow] = {}
        self._rows_of: dict[SequenceState, list[int]] = {}

    def add(self, seq: SequenceState, rows: list[int], drafts: Sequence[int]) -> None:
        """`rows` index the logits. Draft tokens are verified as far as there are masks for them."""
        self.sequences.append(seq)
        try:
            masks = seq.constraint.take_masks(drafts)
        except Exception as error:  # a constraint is the caller's code
            seq.fail(error)
            return
        self._rows_of[seq] = rows = rows[: len(masks)]
        self.drafts[rows[0]] = drafts[: len(rows) - 1]
        phase = seq.phases.phase if seq.phases else Phase.PROSE
        more = seq.request.stepwise, phase, [one.slot for one in seq.coupled]
        for depth, row in enumerate(rows):
            draft = drafts[depth - 1] if depth else 0
            self._rows[row] = SampleRow(seq.slot, masks[depth], depth, draft, *more)

    def dispatch(self, result: ForwardPass) -> None:
        top = max((seq.request.top_logprobs for seq in self._rows_of), default=0)
        self.feed, self._fetch = self._sampler.sample(
            result.logits, self._rows, top, result.tapped_rows
        )

    def wait(self) -> dict[int, int]:
        """Append the tokens when they come. Returns how many drafts each chunk accepted."""
        sampled, accepted = self._fetch(), {}
        for seq, rows in self._rows_of.items():
            chunk = rows[0]  # a chunk's first row of logits has the chunk's own index
            own = [sampled[row] for row in rows if row in sampled]
            accepted[chunk] = len(own) - 1
            try:
                for one in own:
                    seq.append_sampled(*one)
            except Exception as error:  # a constraint is the caller's code
                seq.fail(error)
                accepted[chunk] = 0
        return accepted


class BatchSampler:
    """A request whose grammar mask is late is deferred, so that it delays no other.

    Its logits are kept, it sits out the next steps, and it is sampled alone when the mask comes.
    So is a request that waits for the logits of those that are coupled to it.
    """

    def __init__(self, sampler: SlotSampler) -> None:
        self._sampler, self._workers = sampler, MaskWorkers(sampler.slot_count)
        self.deferred: dict[SequenceState, tuple[ForwardPass, int]] = {}  # with its row

    @property
    def blocked(self) -> list[SequenceState]:
        """The deferred sequences that still cannot be sampled."""
        return [seq for seq in self.deferred if not _is_ready(seq)]

    def pending_masks(self) -> list[Future[Any]]:
        return [seq.constraint.pending for seq in self.deferred if seq.constraint.pending]

    def forget(self, seq: SequenceState) -> None:
        self.deferred.pop(seq, None)

    def preempt(self, seq: SequenceState) -> None:
        """Save its row. A processor's state may come from logits, so tokens cannot restore it."""
        seq.saved_sampler_row = None if seq.leader else self._sampler.read(seq.slot)
        self.forget(seq)

    def copy_row(self, parent: SequenceState, child: SequenceState) -> None:
        """With the child's own seed."""
        if row := parent.saved_sampler_row if parent.slot < 0 else self._sampler.read(parent.slot):
            settings = row.settings._replace(key=key_of(child.seed))
            child.saved_sampler_row = row._replace(settings=settings)

    def prepare_slot(self, seq: SequenceState, *, is_new: bool) -> None:
        """Bring the sequence's row on the device up to date."""
        sampler = self._sampler
        if seq.leader:
            return
        if is_new:
            row, seq.saved_sampler_row = seq.saved_sampler_row, None
            try:
                params = dataclasses.replace(seq.request.sampling, spans=seq.constraint.spans)
                row = row or sampler.new_row(params, seq.seed, seq.request.prompt)
            except Exception as error:  # whatever the checks missed must not stop the others
                seq.fail(error)
                return
            sampler.fill(seq.slot, row)
        if seq.unobserved:
            sampler.observe(seq.slot, seq.unobserved)
            seq.unobserved.clear()

    def start(
        self, result: ForwardPass, chunks: Sequence[Chunk], drafts: Mapping[int, Sequence[int]]
    ) -> PendingSample:
        """`drafts` has the draft tokens to verify, for each chunk that is to be sampled."""
        if held := {row: seq.slot for row in drafts if (seq := chunks[row].seq).leader}:
            self._sampler.hold(result.logits, held)
            drafts = {row: own for row, own in drafts.items() if row not in held}
        constrained = {row: one for row in drafts if (one := chunks[row].seq.constraint).matcher}
        if constrained:
            # A preempted request may still have a mask on the way, for other draft tokens.
            drafts = {**drafts, **{row: () for row, one in constrained.items() if one.pending}}
            self._compute_masks(constrained, drafts, result.logits)

        sample, counts = PendingSample(self._sampler), (len(chunk.drafts) for chunk in chunks)
        draft_rows = list(itertools.accumulate(counts, initial=len(chunks)))
        for row, own in drafts.items():
            if not _is_ready(chunks[row].seq):
                self.deferred[chunks[row].seq] = result, row
            else:
                rows = [row, *range(draft_rows[row], draft_rows[row] + len(own))]
                sample.add(chunks[row].seq, rows, own)
        sample.dispatch(result)
        return sample

    def sample_deferred(self) -> list[SequenceState]:
        """Sample each deferred sequence that no longer waits."""
        ready = list(filter(_is_ready, self.deferred))
        for seq in ready:
            (result, row), sample = self.deferred.pop(seq), PendingSample(self._sampler)
            sample.add(seq, [row], ())
            sample.dispatch(result)
            sample.wait()
            seq.replay_count = 0
        return ready

    def _compute_masks(
        self,
        constraints: Mapping[int, ConstraintState],
        drafts: Mapping[int, Sequence[int]],
        logits: jax.Array,
    ) -> None:
        fresh = [row for row, constraint in constraints.items() if not constraint.pending]
        tasks = [functools.partial(constraints[row].allowed_along, drafts[row]) for row in fresh]
        for row, future in zip(fresh, self._workers.compute(tasks), strict=True):
            constraints[row].pending = future
        if not all(constraint.is_ready for constraint in constraints.values()):
            logits.block_until_ready()  # until the logits exist, a slow mask costs nothing


def _is_ready(seq: SequenceState) -> bool:
    has_partners = (
        not seq.coupled or not seq.is_generating or all(one.is_caught_up for one in seq.coupled)
    )
    return has_partners and seq.constraint.is_ready
