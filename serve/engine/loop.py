"""The step loop: schedule, run the model, sample, report."""

import concurrent.futures
import time
from collections.abc import Container, Iterable
from dataclasses import dataclass

import jax

from callwright.serve.engine.request import Output
from callwright.serve.engine.runner.model_runner import ModelRunner
from callwright.serve.engine.runner.worker import ForwardPass
from callwright.serve.engine.sampler.batch_sampler import BatchSampler, PendingSample
from callwright.serve.engine.scheduler.scheduler import Chunk, Scheduler
from callwright.serve.engine.sequence import SequenceState
from callwright.serve.engine.speculative.speculator import Speculator

_IDLE_SECONDS = 0.01  # the longest that a step waits when no request can go on


@dataclass
class _RunningBatch:
    """A forward pass that the device has been given. Row i of its logits belongs to chunk i."""

    chunks: list[Chunk]
    is_decode: bool
    started: float
    result: ForwardPass


class StepLoop:
    """While every request is decoding, it uses asynchronous (overlap) scheduling.

    The device is then given the next forward pass before this step's tokens reach the host, and
    reads them straight from the sampler. That pass is valid whichever tokens were sampled: if a
    span was injected, it has computed the span's first token, and if a request ended, its row is
    ignored.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        runner: ModelRunner,
        sampler: BatchSampler,
        speculator: Speculator,
    ) -> None:
        self.sequences: dict[int, SequenceState] = {}
        # On a CPU the forward pass needs the host's own cores, so there is nothing to overlap.
        self.async_scheduling = jax.default_backend() != "cpu"
        self._scheduler, self._runner = scheduler, runner
        self._sampler, self._speculator = sampler, speculator
        self._next: _RunningBatch | None = None
        self.unread: list[Output] = []  # made between steps, and returned by the next

    def has_work(self, excepted: Container[int] = ()) -> bool:
        """False if every request waits for its caller, or for an update."""
        own = (seq for seq in self.sequences.values() if seq.id not in excepted)
        return bool(self.unread) or any(map(self._scheduler.wants_to_run, own))

    def add(self, seq: SequenceState, beside: SequenceState | None = None) -> None:
        """A sequence that starts as `beside` does waits for that one to compute what they share."""
        self.sequences[seq.id] = seq
        parent = beside and self._scheduler.unforked.get(beside, beside)
        if (
            parent
            and not parent.proposal
            and (position := _shared_length(parent, seq)) > parent.computed
        ):
            parent.twins[seq], self._scheduler.unforked[seq] = position, parent
            return
        for one in seq.group:
            self._scheduler.add(one)

    def fork(self, parent: SequenceState, child: SequenceState) -> None:
        """With no room to run now, the child waits, and is then computed from the prefix cache."""
        self.add(child)
        self._sampler.copy_row(parent, child)
        position, logits = parent.computed, self._sampler.deferred.get(parent)
        for row, chunk in enumerate(self._next.chunks if self._next else ()):
            if chunk.seq is parent and self._next:  # the device is a step ahead of the host
                if not chunk.is_last or parent.score_from is not None:
                    return  # that step has only begun on injected tokens
                position, logits = chunk.end, (self._next.result, row)
        if parent.slot >= 0 and self._fork_at(parent, child, position):
            child.image_features = dict(parent.image_features)
            child.replay_count = parent.replay_count
            if logits:
                self._sampler.deferred[child] = logits

    def announce(self, seq: SequenceState) -> None:
        """Report a sequence that has changed between steps, if no step will."""
        if seq.proposal or (not seq.is_generating and seq.score_from is None):
            self.unread += self._report([seq])

    def remove(self, request_id: int) -> None:
        if seq := self.sequences.pop(request_id, None):
            if parent := self._scheduler.unforked.pop(seq, None):
                del parent.twins[seq]
            for one in () if parent else seq.group:
                self._scheduler.remove(one)
            self._sampler.forget(seq)
            for twin in list(seq.twins):
                self._queue_twin(seq, twin)
        if not self._scheduler.running:
            self._next = None

    def clear_cache(self) -> None:
        """Stop every request where it is. Each is computed again when it goes on."""
        concurrent.futures.wait(self._sampler.pending_masks())
        self._next = None
        self._scheduler.clear()
        for seq in self.sequences.values():
            for one in seq.group:
                one.image_features.clear()

    def step(self) -> list[Output]:
        outputs, self.unread = self.unread, []
        outputs += self._report(self._sampler.sample_deferred())
        outputs += self._report(self._scheduler.failed())
        self._scheduler.advance_host_caches()
        if batch := self._next or self._run(*self._schedule()):
            return outputs + self._report(self._sample(batch))
        if not outputs and self.sequences:
            self._wait_for_inputs()
        return outputs

    def _schedule(self) -> tuple[list[Chunk], bool]:
        """The chunks of a step, and whether all of them only decode."""
        chunks = self._scheduler.schedule(paused=self._sampler.deferred)
        is_decode = all(one.is_last and one.size == 1 + one.seq.replay_count for one in chunks)
        return self._speculator.add_drafts(chunks) if is_decode else chunks, is_decode

    def _run(
        self, chunks: list[Chunk], is_decode: bool, feed: jax.Array | None = None
    ) -> _RunningBatch | None:
        if not chunks:
            return None
        started = time.perf_counter()
        self._speculator.reserve_pages(chunks)
        self._scheduler.before_running(chunks)
        return _RunningBatch(chunks, is_decode, started, self._runner.forward(chunks, feed))

    def _sample(self, batch: _RunningBatch) -> list[SequenceState]:
        """Returns the sequences that have something to report. Only `wait` waits for the device."""
        chunks = batch.chunks
        live = {row: one for row, one in enumerate(chunks) if one.seq.id in self.sequences}
        self._commit(batch, live)
        drafts = {row: self._scheduler.verifiable(one) for row, one in live.items() if one.is_last}
        sample = self._sampler.start(batch.result, chunks, drafts)
        drafted = self._speculator.run_mtp(chunks, sample)
        self._next = self._run_next(chunks, sample, drafted)

        accepted = sample.wait()
        for row, count in accepted.items():
            self._scheduler.accept_drafts(chunks[row].seq, count)
        now = time.perf_counter()
        if batch.is_decode:
            self._speculator.policy.record(chunks, sum(accepted.values()), now - batch.started)
        if drafted is not None:
            self._speculator.collect_mtp_drafts(drafted, chunks, is_overlapped=bool(self._next))
        if self._next:
            self._next.started = now
            self._next.chunks = self._speculator.resolve(self._next.chunks, accepted)
        return sample.sequences

    def _commit(self, batch: _RunningBatch, chunks: dict[int, Chunk]) -> None:
        """The host's bookkeeping for a forward pass, done while the device runs it."""
        for row, chunk in chunks.items():
            seq = chunk.seq
            self._sampler.prepare_slot(seq, is_new=chunk.admitted)
            if seq.score_from is not None or seq.trace:
                offset = sum(one.size for one in batch.chunks[:row])
                if seq.trace:
                    self._runner.trace_chunk(chunk, batch.result, offset)
                if seq.score_from is not None and seq.score_from < chunk.end:
                    seq.add_scores(self._runner.score_chunk(chunk, batch.result.hidden, offset))
            if (snapshot := self._scheduler.commit(chunk)) is not None:
                self._runner.take_snapshot(seq, snapshot)
            for twin, position in [*seq.twins.items()]:
                if position <= seq.computed:
                    self._queue_twin(seq, twin)
                    can_fork = self._scheduler.can_fork_at(seq, position)
                    if can_fork and self._fork_at(seq, twin, position) and twin.trace:
                        twin.trace.copy_start(seq.trace, position)

    def _queue_twin(self, parent: SequenceState, twin: SequenceState) -> None:
        del parent.twins[twin], self._scheduler.unforked[twin]
        self._scheduler.add(twin)

    def _fork_at(self, parent: SequenceState, child: SequenceState, position: int) -> bool:
        if has_room := self._scheduler.fork(parent, child, position):
            self._runner.fork(parent, child)
            self._sampler.prepare_slot(child, is_new=True)
        return has_room

    def _run_next(
        self, chunks: list[Chunk], sample: PendingSample, drafted: jax.Array | None
    ) -> _RunningBatch | None:
        """Start the next step early, if this one gives every request a token and ends none."""
        if not self.async_scheduling or len(sample.drafts) < len(chunks):
            return None
        following = self._scheduler.schedule_next(chunks, sample.drafts, self._sampler.blocked)
        following = self._speculator.add_drafts(following, are_on_device=drafted is not None)
        return self._run(following, True, sample.feed if drafted is None else drafted)

    def _report(self, sequences: Iterable[SequenceState]) -> list[Output]:
        outputs = [seq.report() for seq in sequences]
        for output in outputs:
            if output.finish_reason:
                self.remove(output.request_id)
        return outputs

    def _wait_for_inputs(self) -> None:
        futures = [*self._sampler.pending_masks(), *self._runner.pending_images()]
        futures += self._scheduler.pending_fetches()
        if unfinished := [one for one in futures if not one.done()]:
            concurrent.futures.wait(unfinished, _IDLE_SECONDS, "FIRST_COMPLETED")


def _shared_length(parent: SequenceState, seq: SequenceState) -> int:
    """How many of the first tokens `seq` could take from the parent's cache entries."""
    if parent.salt != seq.salt or parent.images != seq.images or seq.coupled or seq.error:
        return 0
    ours, theirs = seq.request.prompt, parent.request.prompt
    length = min(seq.tokens_reusable_from(parent), len(ours), len(theirs))
    if ours is not theirs:
        length = next((index for index in range(length) if ours[index] != theirs[index]), length)
    return 0 if any(image.end > length for image in seq.images) else length
