"""Turns the scheduler's chunks into calls on the model, on every host."""

from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np
from tqdm import tqdm

from callwright.model.ngram_table import NgramTable
from callwright.model.step import Batch
from callwright.serve.engine.batches import pack_batch, pack_draft, pack_images, pack_ngrams
from callwright.serve.engine.deployment import Deployment
from callwright.serve.engine.request import ScoredToken, scored_tokens
from callwright.serve.engine.scheduler import Chunk, Job

_SCORED_AT_ONCE = 64  # prompt tokens; each needs a row of logits


class Runner:
    def __init__(self, deployment: Deployment, ngram_tables: Sequence[NgramTable]) -> None:
        self._deployment, self._ngram_tables = deployment, ngram_tables

    @property
    def takes_device_tokens(self) -> bool:
        """Other hosts, and n-gram tables, need a step's tokens on the host."""
        return self._deployment.hosts.count == 1 and not self._ngram_tables

    def warm_up(self) -> Iterator[jax.Array]:
        """Compile every shape that a request can reach, yielding its logits. Page 0 is spoiled."""
        limits = self._deployment.limits
        chunks = [Chunk(Job(0, [0], pages=array("i", [0]), slot=0), 0, 1)]
        for bucket in tqdm(limits.buckets[::-1], desc="Compiling", unit="shape"):
            logits, hidden = self.forward(chunks, bucket=bucket)
            if self._deployment.model.drafter is not None:
                self.draft(chunks, [0], 0, bucket=bucket)
            yield logits
        self.score(np.asarray(hidden), [0], 0)
        if limits.state_slots:
            self.copy_state(0, 0)

    def forward(
        self, chunks: Sequence[Chunk], tokens: jax.Array | None = None, *, bucket: int | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Logits, a row for each chunk, and the hidden states of the chunks' tokens, end to end.

        `tokens`, on the device, are for chunks whose own have not reached the host yet.
        """
        for chunk in chunks:
            if chunk.restore_from is not None:
                self.copy_state(chunk.restore_from, chunk.job.slot)
        batch = self._pack(chunks, bucket)
        logits, hidden = self._call(
            "forward", batch if tokens is None else batch._replace(tokens=tokens)
        )
        return logits, hidden

    def draft(
        self,
        chunks: Sequence[Chunk],
        accepted: Sequence[int],
        length: int,
        *,
        bucket: int | None = None,
    ) -> jax.Array:
        """The drafter's guesses, a row for each chunk of the last forward pass."""
        batch, page_size = self._pack(chunks, bucket), self._deployment.limits.page_size
        guesses: jax.Array = self._call(
            "draft", pack_draft(chunks, batch, accepted, page_size, length)
        )
        return guesses

    def copy_state(self, source: int, target: int) -> None:
        self._call("copy_state", source, target)

    def score(self, hidden: np.ndarray, tokens: Sequence[int], top: int) -> list[ScoredToken]:
        """Score tokens that are known already, each after the hidden state beside it."""
        spare = -len(tokens) % _SCORED_AT_ONCE
        hidden = np.pad(hidden[: len(tokens)], [(0, spare), (0, 0)])
        targets = np.array([*tokens, *[0] * spare], np.int32)
        scored = []
        for start in range(0, len(targets), _SCORED_AT_ONCE):
            span = slice(start, start + _SCORED_AT_ONCE)
            logprobs = jax.device_get(self._call("score", hidden[span], targets[span]))
            scored += scored_tokens(targets[span], logprobs, top, np.zeros(_SCORED_AT_ONCE, bool))
        return scored[: len(tokens)]

    def _pack(self, chunks: Sequence[Chunk], bucket: int | None) -> Batch:
        batch = pack_batch(chunks, self._deployment.limits, bucket)
        size = len(batch.tokens)
        if encoder := self._deployment.encoder:
            batch = batch._replace(images=pack_images(chunks, size, encoder.encode))
        if self._ngram_tables:
            batch = batch._replace(ngrams=pack_ngrams(chunks, self._ngram_tables, size))
        return batch

    def _call(self, method: str, *arguments: Any) -> Any:
        self._deployment.hosts.send((method, arguments))
        return getattr(self._deployment.shard, method)(*arguments)
