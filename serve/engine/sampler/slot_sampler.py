"""Keeps each running request's sampler row on the device, and samples with those rows."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from callwright.sampling.context import Phase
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
    only_proposes: bool = False
    phase: int = Phase.PROSE
    coupled_slots: Sequence[int] = ()


class Sampled(NamedTuple):
    token: ScoredToken
    rest_of_span: list[int]
    ends: bool


class SlotSampler:
    def __init__(self, programs: SamplerPrograms, known_tokens: np.ndarray) -> None:
        self.slot_count, self.new_row = programs.slot_count, programs.new_row
        self._programs = programs
        self._known = pack_mask(np.pad(known_tokens, (0, programs.width - len(known_tokens)))[None])
        self._open_masks: dict[int, jax.Array] = {}
        self._last_table: tuple[list[int], Any] = [], None
        zeros = jax.tree.map(lambda one: np.zeros(one.shape, one.dtype), programs.shapes)
        self._slots: SamplerSlots = jax.device_put(zeros, programs.placements, may_alias=False)
        self._names: list[Collection[str]] = [()] * self.slot_count  # of the processors that are on
        self._most_coupled = max((one.coupled for one in programs.processors), default=0)
        self._held: Any = None
        self._no_hidden: dict[int, jax.Array] = {}  # by rows, if some processor reads hidden states
        if self._most_coupled:
            held = np.zeros((self.slot_count, programs.width), np.float32)
            self._held = jax.device_put(held, programs.by_vocabulary, may_alias=False)

    def warm_up(self, logits: jax.Array, hidden: jax.Array | None) -> None:
        """Compile every program for logits of this shape. It overwrites slot 0."""
        self.fill(0, self.new_row(SamplingParams(), 0, [0]))
        self.fill(0, self.read(0))
        self.observe(0, [0])
        for tokens in (None, self._known[0]):
            self.sample(logits, {0: SampleRow(0, Allowed(tokens, []))}, 0)
        if self._most_coupled:
            self.hold(logits, {})
        if names := [one.name for one in self._programs.processors]:
            self._names[0] = names
            if hidden is not None and any(
                one.hidden_layer is not None for one in self._programs.processors
            ):
                self._no_hidden[len(hidden)] = jax.device_put(
                    np.zeros(hidden.shape, hidden.dtype), self._programs.replicated
                )
            self.sample(logits, {0: SampleRow(0, Allowed(None, []))}, 0, hidden)

    def fill(self, slot: int, row: SamplerSlots) -> None:
        self._slots = self._programs.fill(self._slots, np.int32(slot), row)
        self._names[slot] = [name for name, one in row.settings.processors.items() if one.is_on[0]]

    def hold(self, logits: jax.Array, slots: Mapping[int, int]) -> None:
        """Keep these rows of logits, by their slots, for the requests that they are coupled to."""
        places = np.array([slots.get(row, self.slot_count) for row in range(len(logits))], np.int32)
        self._held = self._programs.hold(self._held, logits, places)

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
        self,
        logits: jax.Array,
        sampled_rows: Mapping[int, SampleRow],
        top: int,
        hidden: jax.Array | None = None,
    ) -> tuple[jax.Array, Callable[[], dict[int, Sampled]]]:
        """Start sampling these rows, with `top` alternatives each.

        Returns the next step's feed (see `runner/packing.py`), and a function that waits for the
        results. Those leave out the rows that follow a rejected draft token.
        """
        rows, slots, programs = len(logits), self._slots, self._programs
        inputs = logits, self._table(rows, sampled_rows, top), self._mask(rows, sampled_rows)
        names = {row: own for row, one in sampled_rows.items() if (own := self._names[one.slot])}
        if names:
            if (blank := self._no_hidden.get(rows)) is None or hidden is None:
                hidden = blank
            more = (
                jax.device_put(hidden, programs.replicated),
                self._held,
                self._coupled_slots(rows, sampled_rows),
            )
            table, feed, state, values = programs.process(*slots, *inputs, *more)
            self._slots = slots._replace(state=state)
        else:
            table, feed, state, values = programs.sample(*slots.without_processors(), *inputs)
            self._slots = slots.with_plain_state(state)
        table.copy_to_host_async()

        def fetch() -> dict[int, Sampled]:
            results = steps.read_results(np.asarray(table))
            tokens, lengths, ends = results.tokens, results.lengths.tolist(), results.ends.tolist()
            firsts = scored_tokens(
                tokens[:, 0], results.logprobs, top, results.is_span, results.sampled_logprobs
            )
            if any(values.values()):
                _add_values(firsts, jax.device_get(values), names)
            return {
                row: Sampled(
                    firsts[row], tokens[row, 1:length].tolist() if length > 1 else [], ends[row]
                )
                for row in sampled_rows
                if (length := lengths[row])
            }

        return feed, fetch

    def _coupled_slots(self, rows: int, sampled_rows: Mapping[int, SampleRow]) -> Any:
        if not self._most_coupled:
            return None
        slots = np.zeros((rows, self._most_coupled), np.int32)
        for row, one in sampled_rows.items():
            slots[row, : len(one.coupled_slots)] = one.coupled_slots
        return slots

    def _table(self, rows: int, sampled_rows: Mapping[int, SampleRow], top: int) -> Any:
        """The `RowTable` on the device. It is uploaded only when it has changed."""
        values: list[int] = []
        idle = self.slot_count, 0, 0, 0, -1, 0, 0, 0
        for row in map(sampled_rows.get, range(rows)):
            if row is None:
                values += idle
                continue
            spans = row.allowed.spans
            bits = sum(1 << n for n, is_on in enumerate(spans) if is_on) if spans else _ALL_SPANS
            values += row.slot, row.depth, row.draft_token, bits, row.allowed.only_if_top, top > 0
            values += row.only_proposes, row.phase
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


def _add_values(
    tokens: list[ScoredToken], values: Any, names: Mapping[int, Collection[str]]
) -> None:
    """`values` is `Drawn.values`, and `names` has the processors that are on in each row."""
    for row, own in names.items():
        emitted = ((name, *one) for name in own for one in values.get(name, {}).items())
        named = {f"{name}.{key}": float(column[row]) for name, key, column in emitted}
        tokens[row] = dataclasses.replace(tokens[row], values=named)
