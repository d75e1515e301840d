"""Draws a step's tokens: one for each request, and one more for each draft token it accepts."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from typing import Any, NamedTuple

import jax

from callwright.serve.engine.constraint import Allowed, ConstraintState
from callwright.serve.engine.request_state import RequestState
from callwright.serve.engine.sampler.masks import MaskWorkers
from callwright.serve.engine.sampler.slot_sampler import Order, SlotSampler
from callwright.serve.engine.scheduler.scheduler import Chunk, Job


class Draw:
    """One call of the sampler, whose results are on their way."""

    def __init__(self, sampler: SlotSampler) -> None:
        self.drafts: dict[int, Sequence[int]] = {}
        """For each chunk that is being sampled, the draft tokens that are being verified."""
        self.accepted: dict[int, int] = {}
        self.finished: list[RequestState] = []
        """Those that have something to report, once `accept` has run."""
        self._sampler = sampler
        self._orders: dict[int, Order] = {}
        self._chains: list[tuple[RequestState, list[int]]] = []

    def add(
        self,
        generation: RequestState,
        rows: list[int],
        drafts: Sequence[int],
        masks: Sequence[Allowed],
    ) -> None:
        """`rows` are those of its logits. Drafts are verified as far as there are masks."""
        slot, rows = generation.job.slot, rows[: len(masks)]
        for depth, row in enumerate(rows):
            self._orders[row] = Order(slot, masks[depth], depth, drafts[depth - 1] if depth else 0)
        self.drafts[rows[0]] = drafts[: len(rows) - 1]
        self._chains.append((generation, rows))

    def send(self, logits: jax.Array) -> None:
        top = max((one.request.top_logprobs for one, _ in self._chains), default=0)
        self.feed, self._fetch = self._sampler.sample(logits, self._orders, top)

    def accept(self) -> dict[int, int]:
        """Wait for the tokens, and append them. Returns how many drafts each chunk accepted."""
        sampled = self._fetch()
        for generation, rows in self._chains:
            index = rows[0]  # a chunk's first row of logits has the chunk's own index
            own = [sampled[row] for row in rows if row in sampled]
            self.accepted[index] = len(own) - 1
            try:
                for first, rest_of_span in own:
                    generation.accept(first, rest_of_span)
            except Exception as error:  # a constraint is the caller's code
                generation.fail(error)
                self.accepted[index] = 0
        return self.accepted


class _Held(NamedTuple):
    logits: jax.Array
    row: int


class Drawer:
    """A request whose mask is late keeps its logits here, and is sampled when the mask comes."""

    def __init__(self, sampler: SlotSampler) -> None:
        self._sampler, self._workers = sampler, MaskWorkers(sampler.slot_count)
        self._held: dict[RequestState, _Held] = {}

    @property
    def held_jobs(self) -> list[Job]:
        return [generation.job for generation in self._held]

    @property
    def late_jobs(self) -> list[Job]:
        """Those that cannot go on yet."""
        return [one.job for one in self._held if not one.steering.is_ready]

    def waits(self) -> list[Future[Any]]:
        return [one.steering.pending for one in self._held if one.steering.pending]

    def forget(self, generation: RequestState) -> None:
        self._held.pop(generation, None)

    def start(
        self,
        logits: jax.Array,
        chunks: Sequence[Chunk],
        generations: Sequence[RequestState],
        wanted: Mapping[int, Sequence[int]],
    ) -> Draw:
        """`wanted` has the draft tokens to verify, for each chunk that is to be sampled."""
        guided = {row: one for row in wanted if (one := generations[row].steering).guide}
        # A preempted request may still have its mask on the way, for other draft tokens.
        wanted = {**wanted, **{row: () for row, one in guided.items() if one.pending}}
        if guided:
            self._compute_masks(guided, wanted, logits)

        draw, counts = Draw(self._sampler), (len(chunk.guess) for chunk in chunks)
        firsts = list(itertools.accumulate(counts, initial=len(chunks)))
        for row, drafts in wanted.items():
            if row in guided and not guided[row].is_ready:
                self._held[generations[row]] = _Held(logits, row)
            else:
                rows = [row, *range(firsts[row], firsts[row] + len(drafts))]
                _add(draw, generations[row], rows, drafts)
        draw.send(logits)
        return draw

    def draw_held(self) -> list[RequestState]:
        """Sample each whose mask has come."""
        ready = [one for one in self._held if one.steering.is_ready]
        for generation in ready:
            (logits, row), draw = self._held.pop(generation), Draw(self._sampler)
            _add(draw, generation, [row], ())
            draw.send(logits)
            draw.accept()
            generation.rerun = 0
        return ready

    def _compute_masks(
        self,
        guided: Mapping[int, ConstraintState],
        wanted: Mapping[int, Sequence[int]],
        logits: jax.Array,
    ) -> None:
        fresh = [row for row, steering in guided.items() if not steering.pending]
        tasks = [functools.partial(guided[row].allowed_along, wanted[row]) for row in fresh]
        for row, future in zip(fresh, self._workers.compute(tasks), strict=True):
            guided[row].pending = future
        if not all(steering.is_ready for steering in guided.values()):
            logits.block_until_ready()  # until then, waiting costs the others nothing


def _add(draw: Draw, generation: RequestState, rows: list[int], drafts: Sequence[int]) -> None:
    draw.finished.append(generation)
    try:
        draw.add(generation, rows, drafts, generation.steering.take_masks(drafts))
    except Exception as error:  # a constraint is the caller's code
        generation.fail(error)
