"""A short depthwise causal convolution, whose last inputs are cached between steps."""

import jax
from flax import nnx

from callwright.kernels_pallas.delta_net.convolution import convolve
from callwright.model.batch import Step
from callwright.model.sharding.parameters import parameter
from callwright.model.sharding.partition import Split


class Convolution(nnx.Module):
    def __init__(self, layers: int, channels: int | Split, taps: int, spacing: int = 1) -> None:
        self.taps = parameter(layers, taps, channels)
        self.spacing = spacing

    @jax.named_scope("convolution")
    def __call__(
        self,
        x: jax.Array,  # [rows, channels]
        memory: jax.Array,  # [layers, slots, window * channels]
        layer: jax.Array,
        step: Step,
    ) -> tuple[jax.Array, jax.Array]:  # the same two shapes
        assert step.delta_schedule is not None
        return convolve(x, self.taps[...][layer], memory, layer, step.delta_schedule, self.spacing)
