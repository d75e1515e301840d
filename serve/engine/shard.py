"""This host's part of the weights and the cache. Every host makes the same calls, in order."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding

from callwright.kernels_pallas.kernels import Kernels
from callwright.model.drafting import DraftInputs
from callwright.model.step import Batch
from callwright.model.transformer import Transformer
from callwright.sampling.logprobs import Logprobs
from callwright.serve.engine.batches import feature_shape, with_full_page_table
from callwright.serve.engine.limits import Limits
from callwright.serve.engine.programs import WHOLE, Programs


class Shard:
    """Results are whole, and lie on this host's first device."""

    def __init__(self, model: Transformer, kernels: Kernels, limits: Limits, mesh: Mesh) -> None:
        self._programs = programs = Programs(model, kernels, limits, mesh)
        self._limits, self._weights = limits, jax.tree.leaves(model)
        self._cache, self._everywhere = programs.empty_cache(), NamedSharding(mesh, WHOLE)
        self._hidden: jax.Array | None = None  # of the last step
        self._no_images = {
            size: programs.jit(
                functools.partial(jnp.zeros, shape, model.precision.dtype), (), WHOLE
            )()
            for size in limits.buckets
            if (shape := feature_shape(model.config, size))
        }

    def forward(self, batch: Batch) -> tuple[jax.Array, jax.Array]:
        batch = with_full_page_table(batch, self._limits)
        if self._everywhere.num_devices > 1 and self._everywhere.is_fully_addressable:
            # The sampler's tokens must be spread; the host's go the same way, to share a program.
            batch = batch._replace(tokens=jax.device_put(batch.tokens, self._everywhere))
        if batch.images is not None and batch.images.features is None:
            blank = self._no_images[len(batch.tokens)]
            batch = batch._replace(images=batch.images._replace(features=blank))
        logits, hidden, self._cache = self._programs.forward(self._weights, self._cache, batch)
        self._hidden = hidden
        return logits.addressable_data(0), hidden.addressable_data(0)

    def draft(self, inputs: DraftInputs) -> jax.Array:
        inputs = inputs._replace(batch=with_full_page_table(inputs.batch, self._limits))
        guesses, self._cache = self._programs.draft(
            self._weights, self._cache, self._hidden, inputs
        )
        own: jax.Array = own_copy(guesses)
        return own

    def score(self, hidden: np.ndarray, tokens: np.ndarray) -> Logprobs:
        logprobs: Logprobs = own_copy(self._programs.score(self._weights, hidden, tokens))
        return logprobs

    def copy_state(self, source: int, target: int) -> None:
        slots = np.int32(source), np.int32(target)
        recurrent = self._programs.copy_slot(self._cache.recurrent, *slots)
        self._cache = self._cache._replace(recurrent=recurrent)


def own_copy(replicated: Any) -> Any:
    return jax.tree.map(lambda array: array.addressable_data(0), replicated)
