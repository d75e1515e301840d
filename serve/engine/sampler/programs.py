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
from callwright.serve.engine.sampler.steps import Orders, Slots


class SamplerPrograms:
    """Jitted for logits that lie as `placement` says, and may be padded to `width`."""

    def __init__(
        self,
        slot_count: int,
        vocabulary_size: int,
        width: int,
        placement: NamedSharding,
        end_tokens: Sequence[int] = (),
        processors: Sequence[Processor] = (),
    ) -> None:
        self.slot_count, self.width, self.by_word = slot_count, width, placement
        self.whole = whole = NamedSharding(placement.mesh, PartitionSpec())
        self._end_tokens = end_tokens
        self._processors = [_unpadded(one, vocabulary_size) for one in processors]
        row = self.new_row(SamplingParams(), 0, [])
        self.shapes: Slots = jax.tree.map(
            lambda one: jax.ShapeDtypeStruct((slot_count, *one.shape[1:]), one.dtype), row
        )
        settings, state = jax.tree.map(lambda _: whole, row)
        settings = settings._replace(logit_bias=placement)
        state = state._replace(output_counts=placement, in_prompt=placement)
        self.placements = slots = Slots(settings, state)

        def jit(step: Any, inputs: Any, outputs: Any, donated: Any = ()) -> Any:
            return jax.jit(step, in_shardings=inputs, out_shardings=outputs, donate_argnums=donated)

        def processing(step: Any) -> Any:
            own = functools.partial(step, processors=self._processors)
            return functools.update_wrapper(own, step)

        self.fill = jit(steps.fill_slot, (slots, whole, slots), slots, 0)
        self.read = jit(steps.read_slot, (slots, whole), whole)
        self.observe = jit(processing(steps.observe_slot), (*slots, *[whole] * 3), state, 1)
        inputs = *slots, placement, whole, placement
        self.sample = jit(processing(steps.sample_slots), inputs, (whole, whole, state), 1)

    def new_row(self, params: SamplingParams, seed: int, prompt: Sequence[int]) -> Slots:
        width, processors = self.width, self._processors
        return Slots(
            make_settings(params, seed, width, end_tokens=self._end_tokens, processors=processors),
            make_state(prompt, width, processors=processors),
        )

    def sample_operands(self, rows: int) -> tuple[Any, ...]:
        """Abstract."""
        shape: Any = jax.ShapeDtypeStruct
        orders = shape((rows, len(Orders._fields)), jnp.int32)
        mask = shape((rows, -(-self.width // 32)), jnp.uint32)
        return *self.shapes, shape((rows, self.width), jnp.float32), orders, mask


def _unpadded(processor: Processor, vocabulary_size: int) -> Processor:
    """One that never sees the padding of the logits."""
    if (apply := processor.apply) is None:
        return processor

    def apply_unpadded(logits: jax.Array, *rest: Any) -> tuple[jax.Array, Any]:
        changed, state = apply(logits[:vocabulary_size], *rest)
        return logits.at[:vocabulary_size].set(changed), state

    return dataclasses.replace(processor, apply=apply_unpadded)
