"""Gated DeltaNet: linear attention, whose state is one fixed-size matrix for each head."""

import jax
from flax import nnx

from callwright.kernels_pallas.delta_net import DeltaState, DeltaWeights, Projected
from callwright.model.batch import Step
from callwright.model.cache.state import Cache
from callwright.model.config import DeltaConfig, ModelConfig, Precision
from callwright.model.layers.convolution import Convolution
from callwright.model.layers.linear import Dense, Linear, project_adapted
from callwright.model.layers.residual import LayerInput
from callwright.model.layers.rms_norm import RMSNorm
from callwright.model.sharding.parameters import parameter
from callwright.model.sharding.partition import Partition


class GatedDeltaNet(nnx.Module):
    def __init__(
        self, config: ModelConfig, delta: DeltaConfig, precision: Precision, partition: Partition
    ) -> None:
        layers, hidden = len(delta.layers), config.hidden_size
        self.config = delta
        self.heads, self.key_heads = partition.heads(delta.heads), partition.heads(delta.key_heads)
        keys, values = self.key_heads.times(delta.key_size), self.heads.times(delta.value_size)
        channels = keys.then(keys).then(values)
        storage = precision.other_format, precision.dtype
        self.qkv = Linear(layers, channels, hidden, *storage)
        self.gate = Linear(layers, values, hidden, *storage)
        self.output = Linear(layers, hidden, values, *storage)
        self.convolution = Convolution(layers, channels, delta.taps)
        self.beta = Dense(layers, self.heads, hidden)
        self.time_step = Dense(layers, self.heads, hidden)
        self.time_step_bias = parameter(layers, self.heads)
        self.a_log = parameter(layers, self.heads)
        self.norm = RMSNorm(layers, delta.value_size, config.norm_epsilon)

    @property
    def projections(self) -> list[Linear]:
        return [self.qkv, self.gate]

    def dense_projections(self) -> list[Dense]:
        return [self.time_step, self.beta]

    @jax.named_scope("gated_delta_net")
    def __call__(
        self, inputs: LayerInput, cache: Cache, layer: jax.Array, step: Step
    ) -> tuple[jax.Array, Cache]:  # [parts, rows, hidden] partial sums over this device's heads
        recurrent, operations = cache.recurrent, step.operations
        assert recurrent is not None
        qkv_and_gate = project_adapted(self.projections, inputs.x, layer, step)
        weights = DeltaWeights(
            self.convolution.taps[...],
            self.time_step_bias[...],
            self.a_log[...],
            self.norm.weights,
            key_heads=self.key_heads.local,
            key_size=self.config.key_size,
            gate=self.config.gate,
            dtype=self.output.dtype,
        )
        state = DeltaState(recurrent.delta, recurrent.delta_inputs)
        recalled, state = operations.delta_net(
            Projected(*qkv_and_gate, *inputs.dense_outputs),
            weights,
            state,
            layer,
            step.delta_schedule,
        )
        recurrent = recurrent._replace(delta=state.matrices, delta_inputs=state.recent)
        return self.output.in_parts(recalled, layer, step), cache._replace(recurrent=recurrent)
