"""The sampler's steps, jitted for a mesh. `serve` runs them, and `plan` only compiles them."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec

from callwright.sampling.params import SamplingParams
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
    ) -> None:
        self.slot_count, self.width, self.by_vocabulary = slot_count, width, placement
        self.replicated = replicated = NamedSharding(placement.mesh, PartitionSpec())
        self._end_tokens = end_tokens
        self._processors = [_unpadded(one, vocabulary_size) for one in processors]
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
            own = functools.partial(step, processors=self._processors)
            return functools.update_wrapper(own, step)

        self.fill = jit(steps.fill_slot, (slots, replicated, slots), slots, 0)
        self.read = jit(steps.read_slot, (slots, replicated), replicated)
        self.observe = jit(processing(steps.observe_slot), (*slots, *[replicated] * 3), state, 1)
        inputs = *slots, placement, replicated, placement
        self.sample = jit(
            processing(steps.sample_slots), inputs, (replicated, replicated, state), 1
        )

    def new_row(self, params: SamplingParams, seed: int, prompt: Sequence[int]) -> SamplerSlots:
        width, processors = self.width, self._processors
        return SamplerSlots(
            make_settings(params, seed, width, end_tokens=self._end_tokens, processors=processors),
            make_state(prompt, width, processors=processors),
        )

    def sample_operands(self, rows: int) -> tuple[Any, ...]:
        """The shapes and dtypes of `sample`'s arguments."""
        shape: Any = jax.ShapeDtypeStruct
        table = shape((rows, len(RowTable._fields)), jnp.int32)
        mask = shape((rows, -(-self.width // 32)), jnp.uint32)
        return *self.shapes, shape((rows, self.width), jnp.float32), table, mask


def _unpadded(processor: Processor, vocabulary_size: int) -> Processor:
    """The same processor, but given the logits without their padding."""
    if (apply := processor.apply) is None:
        return processor

    def apply_unpadded(logits: jax.Array, *rest: Any) -> tuple[jax.Array, Any]:
        changed, state = apply(logits[:vocabulary_size], *rest)
        return logits.at[:vocabulary_size].set(changed), state

    return dataclasses.replace(processor, apply=apply_unpadded)
