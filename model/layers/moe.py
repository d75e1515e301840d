"""The gated MLP, dense or as a mixture of experts."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from callwright.kernels_pallas.common.operands import Matrices
from callwright.kernels_pallas.moe import RoutedExperts, SharedExpert
from callwright.model.batch import Step
from callwright.model.checkpoint.quantize import Precision
from callwright.model.config import ExpertsConfig
from callwright.model.layers.linear import Linear, with_matrices
from callwright.model.layers.residual import Reading
from callwright.model.layers.rms_norm import Dense
from callwright.model.sharding.partition import Partition, Split

_Build = Callable[..., tuple[RoutedExperts | None, SharedExpert | None]]


class GatedWeights(nnx.Module):
    """`gate_up` is the gate's rows then the up projection's, each padded to the alignment."""

    def __init__(
        self,
        layers: int,
        hidden_size: int,
        width: int,
        padded: Split,
        precision: Precision,
        experts: Split | None = None,
    ) -> None:
        storage = precision.mlp_format, precision.dtype
        self.width = width
        self.gate_up = Linear(layers, padded.then(padded), hidden_size, *storage, experts=experts)
        self.down = Linear(layers, hidden_size, padded, *storage, experts=experts)

    @property
    def linears(self) -> list[Linear]:
        return [self.gate_up, self.down]

    def _run(self, x: jax.Array, index: jax.Array, step: Step, build: _Build) -> jax.Array:
        def run(*matrices: Matrices) -> jax.Array:
            parts = step.operations.moe(self.gate_up.as_stored(x), *build(*matrices), step.tokens)
            return self.down.outputs.out_of_bands(parts)

        return with_matrices(self.linears, index, run)


class DenseMlp(GatedWeights):
    def __init__(
        self, layers: int, hidden_size: int, width: int, precision: Precision, partition: Partition
    ) -> None:
        super().__init__(layers, hidden_size, width, partition.bands("width", width), precision)

    def small(self) -> list[Dense]:
        return []

    def __call__(self, reading: Reading, index: jax.Array, step: Step) -> jax.Array:
        """This device's share of the output, in parts. `index` counts dense layers."""

        def build(gate_up: Matrices, down: Matrices) -> tuple[None, SharedExpert]:
            return None, SharedExpert(gate_up, down, None)

        return self._run(reading.x, index, step, build)


class Experts(GatedWeights):
    def __init__(
        self, config: ExpertsConfig, hidden_size: int, precision: Precision, partition: Partition
    ) -> None:
        layers = len(config.layers)
        self.config = config
        self.held, padded = partition.experts(config.count, config.width)
        super().__init__(layers, hidden_size, config.width, padded, precision, self.held)
        # Never quantized: a small error here picks a different expert.
        self.router = Dense(layers, config.count, hidden_size)
        width = config.shared_width
        self.shared = DenseMlp(layers, hidden_size, width, precision, partition) if width else None
        self.shared_gate = Dense(layers, 1, hidden_size) if width else None

    @property
    def linears(self) -> list[Linear]:
        return super().linears + (self.shared.linears if self.shared else [])

    def small(self) -> list[Dense]:
        return [self.router, *([self.shared_gate] if self.shared_gate else [])]

    def __call__(self, reading: Reading, index: jax.Array, step: Step) -> jax.Array:
        """This device's share of the output, in parts. `index` counts expert layers."""
        config, (logits, *shared_logits) = self.config, reading.products
        first_held = jnp.array([self.held.own_part() * self.held.local])

        def build(gate_up: Matrices, down: Matrices, *shared: Any) -> tuple[Any, Any]:
            routed = RoutedExperts(
                gate_up, down, logits, first_held, config.chosen, config.normalize
            )
            return routed, SharedExpert(*shared, *shared_logits) if shared else None

        return self._run(reading.x, index, step, build)
