"""Owns the weights and the cache, and runs the compiled model over them."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from callwright.kernels_pallas.kernels import Kernels, compiler_options
from callwright.model.cache import copy_slot, empty_cache
from callwright.model.ngram_table import NgramTable
from callwright.model.transformer import Transformer
from callwright.serve.engine import steps
from callwright.serve.engine.batches import pack_batch, pack_images, pack_ngrams
from callwright.serve.engine.image_encoder import ImageEncoder
from callwright.serve.engine.limits import Limits
from callwright.serve.engine.request import ScoredToken, scored_tokens
from callwright.serve.engine.scheduler import Chunk, Job

_SCORED_AT_ONCE = 64  # prompt tokens; each needs a row of logits

_copy_slot = jax.jit(copy_slot, donate_argnums=0)


class Runner:
    def __init__(
        self,
        model: Transformer,
        kernels: Kernels,
        limits: Limits,
        encoder: ImageEncoder | None,
        ngram_tables: Sequence[NgramTable],
    ) -> None:
        config, dtype = model.config, model.precision.dtype
        self._limits, self._ngram_tables = limits, ngram_tables
        self._cache = empty_cache(config, dtype, kernels, limits.page_count, limits.state_slots)
        self._forward = _bind(steps.forward, model, kernels, donate_first=True)
        self._score = _bind(steps.score, model, kernels, donate_first=False)
        self._encoder = encoder
        depth = 1 + len(config.vision.deep_layers) if config.vision else 0
        self._no_images = {
            size: jnp.zeros((depth, size, config.hidden_size), dtype)
            for size in limits.buckets
            if encoder
        }

    def warm_up(self) -> Iterator[jax.Array]:
        """Compile every shape that a request can reach, yielding its logits. Page 0 is spoiled."""
        chunk = Chunk(Job(0, [0], pages=[0], slot=0), 0, 1)
        for bucket in tqdm(self._limits.buckets, desc="Compiling", unit="shape"):
            logits, hidden = self.forward([chunk], bucket)
            yield logits
        self.score(np.asarray(hidden)[:1], [0], 0)
        if self._cache.recurrent:
            self.copy_state(0, 0)

    def forward(
        self, chunks: Sequence[Chunk], bucket: int | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Logits, a row for each chunk, and the hidden states of the chunks' tokens, end to end."""
        for chunk in chunks:
            if chunk.restore_from is not None:
                self.copy_state(chunk.restore_from, chunk.job.slot)
        batch = pack_batch(chunks, self._limits, bucket)
        if encoder := self._encoder:
            blank = self._no_images[len(batch.tokens)]
            batch = batch._replace(images=pack_images(chunks, blank, encoder.encode))
        if self._ngram_tables:
            batch = batch._replace(
                ngrams=pack_ngrams(chunks, self._ngram_tables, len(batch.tokens))
            )
        logits, hidden, self._cache = self._forward(self._cache, batch)
        return logits, hidden

    def copy_state(self, source: int, target: int) -> None:
        recurrent = _copy_slot(self._cache.recurrent, np.int32(source), np.int32(target))
        self._cache = self._cache._replace(recurrent=recurrent)

    def score(self, hidden: np.ndarray, tokens: Sequence[int], top: int) -> list[ScoredToken]:
        """Score tokens that are known already, each after the hidden state beside it."""
        spare = -len(tokens) % _SCORED_AT_ONCE
        hidden = np.pad(hidden[: len(tokens)], [(0, spare), (0, 0)])
        targets = np.array([*tokens, *[0] * spare], np.int32)
        scored = []
        for start in range(0, len(targets), _SCORED_AT_ONCE):
            span = slice(start, start + _SCORED_AT_ONCE)
            logprobs = jax.device_get(self._score(hidden[span], targets[span]))
            scored += scored_tokens(targets[span], logprobs, top)
        return scored[: len(tokens)]


def _bind(
    step: Callable[..., Any], model: Transformer, kernels: Kernels, *, donate_first: bool
) -> Callable[..., Any]:
    """Jit a step over a model that is flattened here, once, and not on every call."""
    weights, structure = jax.tree.flatten(model)

    def flat_step(weights: list[jax.Array], *arguments: Any) -> Any:
        return step(jax.tree.unflatten(structure, weights), *arguments, kernels=kernels)

    flat_step.__name__ = step.__name__
    jitted = jax.jit(
        flat_step,
        donate_argnums=(1,) if donate_first else (),
        compiler_options=compiler_options(jax.default_backend()),
    )
    return functools.partial(jitted, weights)
