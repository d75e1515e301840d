"""Keeps each running request's sampler row on the device, and samples with those rows."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from callwright.sampling.mask import pack_mask
from callwright.sampling.params import SamplingParams
from callwright.sampling.spans import MAX_SPAN_TOKENS
from callwright.serve.engine.constraint import Allowed
from callwright.serve.engine.request import ScoredToken, scored_tokens
from callwright.serve.engine.sampler import steps
from callwright.serve.engine.sampler.programs import SamplerPrograms
from callwright.serve.engine.sampler.steps import SamplerSlots

_ALL_SPANS = -1


class SampleRow(NamedTuple):
    """How to sample one row of logits."""

    slot: int
    allowed: Allowed
    depth: int = 0
    draft_token: int = 0


Sampled = tuple[ScoredToken, list[int]]
"""A token, and the rest of the span that it begins."""


class SlotSampler:
    def __init__(self, programs: SamplerPrograms, known_tokens: np.ndarray) -> None:
        self.slot_count, self.new_row = programs.slot_count, programs.new_row
        self._programs = programs
        self._known = pack_mask(np.pad(known_tokens, (0, programs.width - len(known_tokens)))[None])
        self._open_masks: dict[int, jax.Array] = {}
        self._last_table: tuple[list[int], Any] = [], None
        zeros = jax.tree.map(lambda one: np.zeros(one.shape, one.dtype), programs.shapes)
        self._slots: SamplerSlots = jax.device_put(zeros, programs.placements, may_alias=False)

    def warm_up(self, logits: jax.Array) -> None:
        """Compile every program for logits of this shape. It overwrites slot 0."""
        self.fill(0, self.new_row(SamplingParams(), 0, [0]))
        self.fill(0, self.read(0))
        self.observe(0, [0])
        for tokens in (None, self._known[0]):
            self.sample(logits, {0: SampleRow(0, Allowed(tokens, []))}, 0)

    def fill(self, slot: int, row: SamplerSlots) -> None:
        self._slots = self._programs.fill(self._slots, np.int32(slot), row)

    def read(self, slot: int) -> SamplerSlots:
        row: SamplerSlots = jax.device_get(self._programs.read(self._slots, np.int32(slot)))
        return row

    def observe(self, slot: int, tokens: Sequence[int]) -> None:
        for start in range(0, len(tokens), MAX_SPAN_TOKENS):
            some = np.array(tokens[start : start + MAX_SPAN_TOKENS], np.int32)
            padded = np.pad(some, (0, MAX_SPAN_TOKENS - len(some)))
            state = self._programs.observe(
                *self._slots, np.int32(slot), padded, np.int32(len(some))
            )
            self._slots = self._slots._replace(state=state)

    def sample(
        self, logits: jax.Array, sampled_rows: Mapping[int, SampleRow], top: int
    ) -> tuple[jax.Array, Callable[[], dict[int, Sampled]]]:
        """Start sampling these rows, with `top` alternatives each.

        Returns the next step's feed (see `runner/packing.py`), and a function that waits for the
        results. Those leave out the rows that follow a rejected draft token.
        """
        rows, settings = len(logits), self._slots.settings
        inputs = self._table(rows, sampled_rows, top), self._mask(rows, sampled_rows)
        table, feed, state = self._programs.sample(*self._slots, logits, *inputs)
        self._slots = SamplerSlots(settings, state)
        table.copy_to_host_async()

        def fetch() -> dict[int, Sampled]:
            results = steps.read_results(np.asarray(table))
            tokens, lengths = results.tokens, results.lengths.tolist()
            firsts = scored_tokens(tokens[:, 0], results.logprobs, top, results.is_span)
            return {
                row: (firsts[row], tokens[row, 1:length].tolist() if length > 1 else [])
                for row in sampled_rows
                if (length := lengths[row])
            }

        return feed, fetch

    def _table(self, rows: int, sampled_rows: Mapping[int, SampleRow], top: int) -> Any:
        """The `RowTable` on the device. It is uploaded only when it has changed."""
        values: list[int] = []
        idle = self.slot_count, 0, 0, 0, -1, 0
        for row in map(sampled_rows.get, range(rows)):
            if row is None:
                values += idle
                continue
            spans = row.allowed.spans
            bits = sum(1 << n for n, is_on in enumerate(spans) if is_on) if spans else _ALL_SPANS
            values += row.slot, row.depth, row.draft_token, bits, row.allowed.only_if_top, top > 0
        if values != self._last_table[0]:
            table = np.array(values, np.int32).reshape(rows, -1)
            self._last_table = values, jax.device_put(table, self._programs.replicated)
        return self._last_table[1]

    def _mask(self, rows: int, sampled_rows: Mapping[int, SampleRow]) -> Any:
        masked = [(row, one.allowed.tokens) for row, one in sampled_rows.items()]
        if all(tokens is None for _, tokens in masked):
            if rows not in self._open_masks:
                known = self._known.repeat(rows, 0)
                self._open_masks[rows] = jax.device_put(known, self._programs.by_vocabulary)
            return self._open_masks[rows]
        mask = self._known.repeat(rows, 0)
        for row, tokens in masked:
            if tokens is not None:
                width = min(len(tokens), mask.shape[1])
                mask[row, :width] &= tokens[:width]
                mask[row, width:] = 0
        return jax.device_put(mask, self._programs.by_vocabulary)
