"""Owns what lives on the device, and runs the compiled steps over it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from tqdm import tqdm

from callwright.kernels_pallas.kernels import Kernels, compiler_options
from callwright.model.cache import empty_cache
from callwright.model.transformer import Transformer
from callwright.sampling.logprobs import Logprobs
from callwright.sampling.mask import pack_mask
from callwright.sampling.params import SamplingParams
from callwright.sampling.state import make_settings, make_state
from callwright.serve.engine import steps
from callwright.serve.engine.batches import pack_batch
from callwright.serve.engine.limits import Limits
from callwright.serve.engine.request import ScoredToken
from callwright.serve.engine.scheduler import Chunk, Job

_SCORED_AT_ONCE = 64  # prompt tokens; each needs a row of logits


class Runner:
    def __init__(
        self, model: Transformer, kernels: Kernels, limits: Limits, known_tokens: np.ndarray
    ) -> None:
        self._limits = limits
        self._vocabulary_size = model.config.vocabulary_size
        self._cache = empty_cache(
            model.config, model.precision.dtype, kernels.paged_attention, limits.page_count
        )
        self._slots = jax.tree.map(
            lambda row: jnp.zeros((limits.max_batch, *row.shape[1:]), row.dtype),
            self._sampler_row(SamplingParams(), 0, [], []),
        )
        mask = pack_mask(known_tokens[None])
        self._masks = {
            rows: jnp.asarray(mask.repeat(rows, axis=0))
            for rows in map(limits.rows_for, limits.buckets)
        }
        self._forward = _bind(steps.forward, model, kernels, donate_first=True)
        self._score = _bind(steps.score, model, kernels, donate_first=False)

    def warm_up(self) -> None:
        """Compile every shape that a request can reach. It leaves page 0 and slot 0 scribbled."""
        chunk = Chunk(Job(0, [0], pages=[0], slot=0), 0, 1)
        self.start(0, SamplingParams(), 0, [0], [])
        for bucket in tqdm(self._limits.buckets, desc="Compiling", unit="shape"):
            logits, hidden = self.forward([chunk], bucket)
            self.sample(logits, {0: 0}, 0)
        self.score(np.asarray(hidden)[:1], [0], 0)

    def start(
        self,
        slot: int,
        params: SamplingParams,
        seed: int,
        prompt: Sequence[int],
        output: Sequence[int],
    ) -> None:
        """Set up a slot for a request that is new, or that resumes after this output."""
        row = self._sampler_row(params, seed, prompt, output)
        self._slots = _fill_slot(self._slots, np.int32(slot), row)

    def forward(
        self, chunks: Sequence[Chunk], bucket: int | None = None
    ) -> tuple[jax.Array, jax.Array]:
        """Logits, a row for each chunk, and the hidden states of the chunks' tokens, end to end."""
        batch = pack_batch(chunks, self._limits, bucket)
        logits, hidden, self._cache = self._forward(self._cache, batch)
        return logits, hidden

    def sample(self, logits: jax.Array, slot_of_row: dict[int, int], top: int) -> list[ScoredToken]:
        """A token for each row, with `top` alternatives. Only rows with a slot mean anything."""
        slots = np.full(len(logits), self._limits.max_batch, np.int32)
        slots[list(slot_of_row)] = list(slot_of_row.values())
        tokens, logprobs, self._slots = _sample_slots(
            self._slots, logits, slots, self._masks[len(logits)], np.bool_(top > 0)
        )
        return _scored_tokens(tokens, logprobs, top)

    def score(self, hidden: np.ndarray, tokens: Sequence[int], top: int) -> list[ScoredToken]:
        """Score tokens that are known already, each after the hidden state beside it."""
        spare = -len(tokens) % _SCORED_AT_ONCE
        hidden = np.pad(hidden[: len(tokens)], [(0, spare), (0, 0)])
        targets = np.array([*tokens, *[0] * spare], np.int32)
        scored = []
        for start in range(0, len(targets), _SCORED_AT_ONCE):
            span = slice(start, start + _SCORED_AT_ONCE)
            scored += _scored_tokens(targets[span], self._score(hidden[span], targets[span]), top)
        return scored[: len(tokens)]

    def _sampler_row(
        self, params: SamplingParams, seed: int, prompt: Sequence[int], output: Sequence[int]
    ) -> steps.Slots:
        size = self._vocabulary_size
        return steps.Slots(make_settings(params, seed, size), make_state(prompt, output, size))


_fill_slot = jax.jit(steps.fill_slot, donate_argnums=0)
_sample_slots = jax.jit(steps.sample_slots, donate_argnums=0)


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


def _scored_tokens(tokens: Any, logprobs: Logprobs, top: int) -> list[ScoredToken]:
    tokens, (chosen, top_tokens, top_values) = jax.device_get((tokens, logprobs))
    columns = (tokens, chosen, top_tokens[:, :top], top_values[:, :top])
    return [
        ScoredToken(token, logprob, tuple(zip(ids, values, strict=True)))
        for token, logprob, ids, values in zip(*(c.tolist() for c in columns), strict=True)
    ]
