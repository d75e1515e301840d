"""Gated DeltaNet: a layer whose memory of the past is a matrix of fixed size for each head."""

import jax
from flax import nnx

from callwright.kernels_pallas.delta_net import DeltaState, DeltaWeights, Projected
from callwright.model.batch import Step
from callwright.model.cache.state import Cache
from callwright.model.checkpoint.quantize import Precision
from callwright.model.config import DeltaConfig, ModelConfig
from callwright.model.layers.convolution import Convolution
from callwright.model.layers.linear import Linear, project
from callwright.model.layers.residual import Reading
from callwright.model.layers.rms_norm import Dense, RMSNorm
from callwright.model.sharding.parameters import parameter
from callwright.model.sharding.partition import Partition


class DeltaNet(nnx.Module):
    def __init__(
        self, config: ModelConfig, delta: DeltaConfig, precision: Precision, partition: Partition
    ) -> None:
        layers, hidden = len(delta.layers), config.hidden_size
        self.config = delta
        self.heads, self.key_heads = partition.heads(delta.heads), partition.heads(delta.key_heads)
        keys, values = self.key_heads.times(delta.key_size), self.heads.times(delta.value_size)
        channels = keys.then(keys).then(values)
        storage = precision.other_format, precision.dtype
        self.mixed = Linear(layers, channels, hidden, *storage)
        self.gate = Linear(layers, values, hidden, *storage)
        self.output = Linear(layers, hidden, values, *storage)
        self.convolution = Convolution(layers, channels, delta.taps)
        self.rate = Dense(layers, self.heads, hidden)
        self.time_step = Dense(layers, self.heads, hidden)
        self.time_step_bias = parameter(layers, self.heads)
        self.log_forgetting = parameter(layers, self.heads)
        self.norm = RMSNorm(layers, delta.value_size, config.norm_epsilon)

    @property
    def projections(self) -> list[Linear]:
        return [self.mixed, self.gate]

    def small(self) -> list[Dense]:
        return [self.time_step, self.rate]

    def __call__(
        self, reading: Reading, cache: Cache, layer: jax.Array, step: Step
    ) -> tuple[jax.Array, Cache]:
        """Its heads' share of the output, in parts. `layer` counts layers of this kind."""
        recurrent, operations = cache.recurrent, step.operations
        assert recurrent is not None
        wide = project(self.projections, reading.x, layer, operations, step.tokens)
        weights = DeltaWeights(
            self.convolution.taps[...],
            self.time_step_bias[...],
            self.log_forgetting[...],
            self.norm.weights,
            key_heads=self.key_heads.local,
            key_size=self.config.key_size,
            gate=self.config.gate,
            dtype=self.output.dtype,
        )
        state = DeltaState(recurrent.delta, recurrent.delta_inputs)
        recalled, state = operations.delta_net(
            Projected(*wide, *reading.products), weights, state, layer, step.delta_schedule
        )
        recurrent = recurrent._replace(delta=state.matrices, delta_inputs=state.recent)
        return self.output.in_parts(recalled, layer, step), cache._replace(recurrent=recurrent)
