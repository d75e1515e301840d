"""Draws a step's tokens: one for each request, and one more for each guess that proves right."""

import itertools
from collections.abc import Callable, Sequence

import jax

from callwright.serve.engine.generation import Generation
from callwright.serve.engine.scheduler import Chunk
from callwright.serve.engine.slot_sampler import SlotSampler
from callwright.serve.engine.steering import Allowed


def draw(
    sampler: SlotSampler,
    logits: jax.Array,
    chunks: Sequence[Chunk],
    generations: Sequence[Generation],
    masks: dict[int, Allowed],
    meanwhile: Callable[[jax.Array], None] | None,
) -> dict[int, int]:
    """For the chunks that have a mask, by their index. Returns how many guesses each got right.

    Every token gets the mask, state and random key that it would have had in a step of its own.
    `meanwhile` is for a step that has no guesses.
    """
    top = max(generation.request.top_logprobs for generation in generations)
    counts = (len(chunk.guess) for chunk in chunks)
    guess_rows = list(itertools.accumulate(counts, initial=len(chunks)))
    right: dict[int, int] = {}
    for depth in itertools.count():
        index_of = {guess_rows[index] + depth - 1 if depth else index: index for index in masks}
        rows = {row: (chunks[index].job.slot, masks[index]) for row, index in index_of.items()}
        masks = {}
        for row, sampled in sampler.sample(logits, rows, top, meanwhile).items():
            index = index_of[row]
            generation, right[index] = generations[index], depth
            with generation.failing_alone():
                generation.accept(*sampled)
                is_right = sampled.first.token in chunks[index].guess[depth : depth + 1]
                if is_right and generation.can_draw_again:
                    masks[index] = generation.steering.allowed()
        if not masks:
            break
    return right
