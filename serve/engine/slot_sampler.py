"""Keeps each running request's sampler row on the device, and samples with those rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from callwright.sampling.mask import Mask, pack_mask
from callwright.sampling.params import SamplingParams
from callwright.sampling.processors import Processor
from callwright.sampling.spans import MAX_SPAN_TOKENS, MAX_SPANS
from callwright.sampling.state import make_settings, make_state
from callwright.serve.engine import steps
from callwright.serve.engine.request import ScoredToken, scored_tokens
from callwright.serve.engine.steering import Allowed

_fill_slot = jax.jit(steps.fill_slot, donate_argnums=0)
_read_slot = jax.jit(steps.read_slot)
_observe_slot = jax.jit(steps.observe_slot, donate_argnums=0, static_argnames="processors")
_sample_slots = jax.jit(steps.sample_slots, donate_argnums=0, static_argnames="processors")


class Sampled(NamedTuple):
    first: ScoredToken
    rest_of_span: list[int]


class SlotSampler:
    def __init__(
        self,
        slot_count: int,
        known_tokens: np.ndarray,
        end_tokens: Sequence[int],
        processors: Sequence[Processor],
    ) -> None:
        self._slot_count, self._vocabulary_size = slot_count, len(known_tokens)
        self._end_tokens, self._processors = end_tokens, tuple(processors)
        self._known = pack_mask(known_tokens[None])
        self._open_masks: dict[int, jax.Array] = {}
        self._slots = jax.tree.map(
            lambda row: jnp.zeros((slot_count, *row.shape[1:]), row.dtype),
            self.new_row(SamplingParams(), 0, []),
        )

    def warm_up(self, logits: jax.Array) -> None:
        """Compile all that these logits' shape needs. It leaves slot 0 scribbled."""
        self._slots = jax.device_put(self._slots, logits.sharding)  # where sampling will leave them
        self.fill(0, self.new_row(SamplingParams(), 0, [0]))
        self.fill(0, self.read(0))
        self.observe(0, [0])
        for tokens in (None, self._known[0]):
            self.sample(logits, {0: (0, Allowed(tokens, []))}, 0)

    def new_row(self, params: SamplingParams, seed: int, prompt: Sequence[int]) -> steps.Slots:
        size, processors = self._vocabulary_size, self._processors
        return steps.Slots(
            make_settings(params, seed, size, end_tokens=self._end_tokens, processors=processors),
            make_state(prompt, size, processors=processors),
        )

    def fill(self, slot: int, row: steps.Slots) -> None:
        self._slots = _fill_slot(self._slots, np.int32(slot), row)

    def read(self, slot: int) -> steps.Slots:
        row: steps.Slots = jax.device_get(_read_slot(self._slots, np.int32(slot)))
        return row

    def observe(self, slot: int, tokens: Sequence[int]) -> None:
        for start in range(0, len(tokens), MAX_SPAN_TOKENS):
            some = np.array(tokens[start : start + MAX_SPAN_TOKENS], np.int32)
            padded = np.pad(some, (0, MAX_SPAN_TOKENS - len(some)))
            self._slots = _observe_slot(
                self._slots, np.int32(slot), padded, np.int32(len(some)), self._processors
            )

    def sample(
        self,
        logits: jax.Array,
        rows: Mapping[int, tuple[int, Allowed]],
        top: int,
        meanwhile: Callable[[jax.Array], None] | None = None,
    ) -> dict[int, Sampled]:
        """For each row that is given a slot and what it allows, a choice and `top` alternatives.

        `meanwhile` gets every row's token, still on the device, before the host waits for them.
        """
        slots = np.full(len(logits), self._slot_count, np.int32)
        slots[list(rows)] = [slot for slot, _ in rows.values()]
        mask = self._mask(len(logits), {row: allowed for row, (_, allowed) in rows.items()})
        next_tokens, results, self._slots = _sample_slots(
            self._slots, logits, slots, mask, np.bool_(top > 0), self._processors
        )
        if meanwhile:
            meanwhile(next_tokens)
        tokens, lengths, is_span, logprobs = steps.read_results(np.asarray(results))
        firsts = scored_tokens(tokens[:, 0], logprobs, top, is_span)
        return {row: Sampled(firsts[row], tokens[row, 1 : lengths[row]].tolist()) for row in rows}

    def _mask(self, row_count: int, rows: Mapping[int, Allowed]) -> Mask:
        if row_count not in self._open_masks:
            self._open_masks[row_count] = jnp.asarray(self._known.repeat(row_count, 0))
        tokens: Any = self._open_masks[row_count]
        spans = np.ones((row_count, MAX_SPANS), bool)
        if any(allowed.tokens is not None for allowed in rows.values()):
            tokens = self._known.repeat(row_count, 0)
        for row, allowed in rows.items():
            if allowed.spans:
                spans[row, : len(allowed.spans)] = allowed.spans
            if allowed.tokens is not None:
                width = min(len(allowed.tokens), tokens.shape[1])
                tokens[row, :width] &= allowed.tokens[:width]
                tokens[row, width:] = 0
        return Mask(tokens, spans)
