"""The sampler's steps, jitted for a mesh. `serve` runs them, and `plan` only compiles them."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from callwright.sampling.params import SamplingParams
from callwright.sampling.processing import unpadded
from callwright.sampling.processors import Processor
from callwright.sampling.state import make_settings, make_state
from callwright.serve.engine.sampler import steps
from callwright.serve.engine.sampler.steps import RowTable, SamplerSlots


class SamplerPrograms:
    """For logits that are sharded by `placement`, and padded from the vocabulary to `width`."""

    def __init__(
        self,
        slot_count: int,
        vocabulary_size: int,
        width: int,
        placement: NamedSharding,
        end_tokens: Sequence[int] = (),
        processors: Sequence[Processor] = (),
        max_context: int = 1,
    ) -> None:
        self.slot_count, self.width, self.by_vocabulary = slot_count, width, placement
        self.replicated = replicated = NamedSharding(placement.mesh, PartitionSpec())
        self._end_tokens, self._max_context = end_tokens, max_context
        self.processors = [unpadded(one, vocabulary_size) for one in processors]
        row = self.new_row(SamplingParams(), 0, [])
        self.shapes: SamplerSlots = jax.tree.map(
            lambda one: jax.ShapeDtypeStruct((slot_count, *one.shape[1:]), one.dtype), row
        )
        settings, state = jax.tree.map(lambda _: replicated, row)
        settings = settings._replace(logit_bias=placement)
        state = state._replace(output_counts=placement, in_prompt=placement)
        self.placements = slots = SamplerSlots(settings, state)

        def jit(step: Any, inputs: Any, outputs: Any, donated: Any = ()) -> Any:
            return jax.jit(step, in_shardings=inputs, out_shardings=outputs, donate_argnums=donated)

        def processing(step: Any) -> Any:
            own = functools.partial(step, processors=self.processors)
            return functools.update_wrapper(own, step)

        self.fill = jit(steps.fill_slot, (slots, replicated, slots), slots, 0)
        self.read = jit(steps.read_slot, (slots, replicated), replicated)
        self.observe = jit(processing(steps.observe_slot), (*slots, *[replicated] * 3), state, 1)
        # A step in which no request has a processor on runs `sample`, which knows of none.
        plain, rows = slots.without_processors(), (placement, replicated, placement)
        self.sample, self.process = (
            jit(step, (*own, *inputs), (replicated, replicated, own.state, replicated), 1)
            for step, own, inputs in (
                (steps.sample_slots, plain, rows),
                (processing(steps.sample_slots), slots, (*rows, replicated, placement, replicated)),
            )
        )
        self.hold = jit(steps.hold_logits, (placement, placement, replicated), placement, 0)

    def new_row(self, params: SamplingParams, seed: int, prompt: Sequence[int]) -> SamplerSlots:
        width, processors = self.width, self.processors
        return SamplerSlots(
            make_settings(params, seed, width, end_tokens=self._end_tokens, processors=processors),
            make_state(prompt, width, processors=processors, max_length=self._max_context),
        )

    def sample_operands(self, rows: int) -> tuple[Any, ...]:
        """The shapes and dtypes of `sample`'s arguments."""
        shape: Any = jax.ShapeDtypeStruct
        table = shape((rows, len(RowTable._fields)), jnp.int32)
        mask = shape((rows, -(-self.width // 32)), jnp.uint32)
        return (
            *self.shapes.without_processors(),
            shape((rows, self.width), jnp.float32),
            table,
            mask,
        )
