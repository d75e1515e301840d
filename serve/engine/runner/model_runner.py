"""Turns the scheduler's chunks into calls on the model, on every host."""

import functools
from array import array
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax
import numpy as np
from tqdm import tqdm

from callwright.model.cache.layout import page_and_slot_bytes
from callwright.model.checkpoint.ngram_table import NgramTable
from callwright.serve.engine.request import ScoredToken, scored_tokens
from callwright.serve.engine.runner.deployment import Deployment
from callwright.serve.engine.runner.extra_inputs import pack_controls, pack_features, pack_ngrams
from callwright.serve.engine.runner.packing import FEED_WIDTH, NEWEST_PAGES, PackedBatch
from callwright.serve.engine.runner.worker import ForwardPass
from callwright.serve.engine.scheduler.host_cache import Key, Kind, transfer_sizes
from callwright.serve.engine.scheduler.pool import CachePool
from callwright.serve.engine.scheduler.scheduler import Chunk
from callwright.serve.engine.sequence import SequenceState

_SCORED_AT_ONCE = 64  # prompt tokens; each needs a row of logits


class ModelRunner:
    def __init__(self, deployment: Deployment, ngram_tables: Sequence[NgramTable]) -> None:
        self._deployment, self.ngram_tables = deployment, ngram_tables
        self._packer = deployment.worker.programs.packer
        self._page_counts = [0] * deployment.limits.max_batch  # in each slot's table on the device

    def cache_pools(self) -> list[CachePool]:
        """An empty one for each rank."""
        limits = self._deployment.limits
        pools = [
            CachePool(
                page_count=limits.page_count,
                page_size=limits.page_size,
                slot_count=limits.slots_per_rank,
                snapshot_count=limits.snapshot_count,
                rank=rank,
            )
            for rank in range(limits.ranks)
        ]
        for pool in pools if limits.host_cache_bytes else ():
            transfers = _Transfers(self, pool.rank)
            pool.add_host_cache(transfers, limits.host_cache_bytes, self._entry_bytes)
        return pools

    def warm_up(self, seq: SequenceState, *, with_controls: bool) -> Iterator[ForwardPass]:
        """Compile every shape by running a dummy sequence in page 0."""
        limits = self._deployment.limits
        seq.pages, seq.slot = array("i", [0]), 0
        chunks = [Chunk(seq, 0, 1, admitted=True)]
        for bucket in tqdm(limits.buckets[::-1], desc="Compiling", unit="shape"):
            for is_controlled in range(1 + with_controls):
                result = self.forward(chunks, bucket=bucket, is_controlled=bool(is_controlled))
            if self._deployment.model.drafter is not None:
                self.draft(np.zeros((limits.max_batch, FEED_WIDTH), np.int32), is_wanted=False)
            yield result
        self._score(np.asarray(result.hidden), [0], 0)
        self._give_feed(np.zeros((limits.max_batch, FEED_WIDTH), np.int32))
        transfers = _Transfers(self, 0)
        for kind, size in self._entry_bytes.items():
            self.call("copy_entry", 0, kind, 0, 0)
            for count in transfer_sizes(size) if limits.host_cache_bytes else ():
                transfers.save(keys := [(kind, b"")] * count, [0] * count)
                transfers.stage(keys)
                transfers.load(kind, [0] * count)
                transfers.drop(keys)

    def forward(
        self,
        chunks: Sequence[Chunk],
        feed: Any = None,
        *,
        bucket: int | None = None,
        is_controlled: bool = False,
    ) -> ForwardPass:
        """`feed`, from the sampler, is for chunks whose tokens have not reached the host yet."""
        for chunk in chunks:
            self._prepare_slot(chunk)
        bucket = bucket or self._packer.bucket_for(chunks)
        tokens = self._deployment.limits.tokens_for(bucket)
        features = pack_features(chunks, tokens) if self._packer.reads_images else None
        packed = PackedBatch(self._packer.pack(chunks, bucket), features)
        if tables := self.ngram_tables:
            # The n-gram table is in host memory, so this waits for the last step's tokens.
            on_host = None if feed is None else np.asarray(feed)
            packed = packed._replace(ngrams=pack_ngrams(chunks, tables, tokens, on_host))
        controls = None
        if is_controlled or any(chunk.seq.plan.is_controlled for chunk in chunks):
            rows, config = self._deployment.limits.rows_for(bucket), self._deployment.model.config
            controls = pack_controls(chunks, rows, config.hidden_size)
        if feed is not None:
            self._give_feed(feed)
        result: ForwardPass = self.call("forward", packed, feed is not None, controls)
        return result

    def fork(self, parent: SequenceState, child: SequenceState) -> None:
        """Copy what the child cannot share: recurrent state, and a page that is not full."""
        limits = self._deployment.limits
        page, offset = divmod(child.computed, limits.page_size)
        if offset:
            self.call("copy_entry", child.rank, "page", parent.pages[page], child.pages[page])
        state = parent.slot % limits.slots_per_rank if limits.state_slots else None
        self._prepare_slot(Chunk(child, 0, 0, admitted=True, restore_from=state))

    def draft(self, feed: Any, *, is_wanted: bool) -> jax.Array:
        """Run the MTP head on the last forward pass, and add its drafts to the feed if wanted."""
        self._give_feed(feed)
        drafted: jax.Array = self.call("draft", is_wanted)
        return drafted

    def pending_images(self) -> list[Future[Any]]:
        return self._deployment.encoder.pending() if self._deployment.encoder else []

    def take_snapshot(self, seq: SequenceState, target: int) -> None:
        own = seq.slot % self._deployment.limits.slots_per_rank
        self.call("copy_entry", seq.rank, "snapshot", own, target)

    def score_chunk(self, chunk: Chunk, hidden: jax.Array, offset: int) -> list[ScoredToken]:
        """Log-probabilities for a chunk's known tokens. Its hidden states start at `offset`."""
        seq = chunk.seq
        # After a preemption, the chunk may start among tokens that are scored already.
        first = max(chunk.start, seq.score_from or 0)
        own = np.asarray(hidden)[offset + first - chunk.start :]
        return self._score(own, seq.tokens[first + 1 : chunk.end + 1], seq.request.top_logprobs)

    def trace_chunk(self, chunk: Chunk, result: ForwardPass, offset: int) -> None:
        """Give a sequence's trace the rows that it lacks. The chunk's tokens start at `offset`."""
        seq, taps = chunk.seq, result.taps
        assert seq.trace is not None
        for name, first, end in seq.trace.wanted(chunk.start, min(chunk.end, seq.last_read)):
            own = slice(offset + first - chunk.start, offset + end - chunk.start)
            if name == "routed_experts" and taps:
                rows = np.asarray(taps.experts)[:, own].swapaxes(0, 1).copy()
            elif name == "hidden":
                is_tapped = taps and seq.request.hidden_layer >= 0
                rows = np.array(
                    np.asarray(taps.hidden if taps and is_tapped else result.hidden)[own]
                )
            else:
                hidden = np.asarray(result.hidden)[own]
                groups = [logits for _, _, logits in self._groups(hidden, [0] * len(hidden))]
                size = self._deployment.model.config.vocabulary_size
                rows = np.concatenate(groups)[: len(hidden), :size].copy()
            seq.trace.add(name, rows)

    def _score(self, hidden: np.ndarray, tokens: Sequence[int], top: int) -> list[ScoredToken]:
        scored = []
        for targets, logprobs, _ in self._groups(hidden, tokens):
            scored += scored_tokens(targets, jax.device_get(logprobs), top)
        return scored[: len(tokens)]

    def _groups(self, hidden: np.ndarray, tokens: Sequence[int]) -> Iterator[tuple[Any, ...]]:
        """Some tokens at a time, with padding: those, their log-probabilities, and the logits."""
        spare = -len(tokens) % _SCORED_AT_ONCE
        hidden = np.pad(hidden[: len(tokens)], [(0, spare), (0, 0)])
        targets = np.array([*tokens, *[0] * spare], np.int32)
        for start in range(0, len(targets), _SCORED_AT_ONCE):
            span = slice(start, start + _SCORED_AT_ONCE)
            yield targets[span], *self.call("score", hidden[span], targets[span])

    def _prepare_slot(self, chunk: Chunk) -> None:
        slot, pages = chunk.seq.slot, chunk.seq.pages
        if chunk.restore_from is not None:
            rank, own = divmod(slot, self._deployment.limits.slots_per_rank)
            self.call("copy_entry", rank, "snapshot", chunk.restore_from, own)
        if chunk.admitted or len(pages) > self._page_counts[slot] + NEWEST_PAGES:
            self.call("set_page_table", slot, np.array(pages, np.int32))
        self._page_counts[slot] = len(pages)

    def _give_feed(self, feed: Any) -> None:
        self._deployment.hosts.send(("take_feed", (None,)))
        self._deployment.worker.take_feed(feed)

    @functools.cached_property
    def _entry_bytes(self) -> dict[Kind, int]:
        page, slot = page_and_slot_bytes(self._deployment.model, self._deployment.kernels)
        return {"page": page, "snapshot": slot} if slot else {"page": page}

    def call(self, method: str, *arguments: Any) -> Any:
        """A method of every host's `Worker`."""
        self._deployment.hosts.send((method, arguments))
        return getattr(self._deployment.worker, method)(*arguments)


class _Transfers(NamedTuple):
    """The host cache's `Transfers`, for one rank."""

    runner: ModelRunner
    rank: int

    def save(self, keys: Sequence[Key], indices: Sequence[int]) -> None:
        self.runner.call("save_entries", self.rank, keys, indices)

    def stage(self, keys: Sequence[Key]) -> Future[Any]:
        staged: Future[Any] = self.runner.call("stage_entries", self.rank, keys)
        return staged

    def load(self, kind: Kind, indices: Sequence[int]) -> None:
        self.runner.call("load_entries", self.rank, kind, indices)

    def drop(self, keys: Sequence[Key]) -> None:
        self.runner.call("drop_entries", self.rank, keys)
