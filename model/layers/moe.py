"""The SwiGLU MLP, dense or as a mixture of experts (MoE) with its router."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from callwright.kernels_pallas.common.operands import Matrices
from callwright.kernels_pallas.moe import RoutedExperts, SharedExpert
from callwright.kernels_pallas.moe.reference import Adapter
from callwright.model.batch import Step
from callwright.model.config import ExpertsConfig, Precision
from callwright.model.layers.host_experts import fetched
from callwright.model.layers.linear import Dense, Linear, with_matrices
from callwright.model.layers.residual import LayerInput
from callwright.model.sharding.parameters import bytes_per_device, replace_nodes
from callwright.model.sharding.partition import Partition, Split


class SwiGLU(nnx.Module):
    """`gate_up` holds the gate projection's rows and then the up projection's, each padded."""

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

    def adapter(self, step: Step, layer: jax.Array, indices: jax.Array | None = None) -> Adapter:
        """`indices` has each expert's place among this device's."""

        def change(stage: int, tiles: jax.Array, sources: jax.Array, experts: Any) -> Any:
            assert step.adaptation is not None
            index = (layer,) if indices is None else (layer, indices[experts])
            return step.adaptation.of_tiles((self.gate_up, self.down)[stage], tiles, sources, index)

        return change


class DenseMLP(SwiGLU):
    def __init__(
        self, layers: int, hidden_size: int, width: int, precision: Precision, partition: Partition
    ) -> None:
        super().__init__(layers, hidden_size, width, partition.bands("width", width), precision)

    def dense_projections(self) -> list[Dense]:
        return []

    @jax.named_scope("mlp")
    def __call__(self, inputs: LayerInput, layer: jax.Array, step: Step) -> jax.Array:
        """Return partial sums [parts, rows, hidden] over this device's shard of the width."""

        def run(gate_up: Matrices, down: Matrices) -> jax.Array:
            x, expert = self.gate_up.pad_input(inputs.x), SharedExpert(gate_up, down, None)
            moe = _moe(step, [self.adapter(step, layer)])
            return self.down.outputs.unpad(moe(x, None, expert, step.tokens))

        return with_matrices(self.linears, layer, run)


class MoE(SwiGLU):
    def __init__(
        self, config: ExpertsConfig, hidden_size: int, precision: Precision, partition: Partition
    ) -> None:
        layers = len(config.layers)
        self.config = config
        self.expert_split, padded = partition.experts(config.count, config.width)
        super().__init__(layers, hidden_size, config.width, padded, precision, self.expert_split)
        # The router is never quantized, because a small error would pick a different expert.
        self.router = Dense(layers, config.count, hidden_size)
        width = config.shared_width
        self.shared = DenseMLP(layers, hidden_size, width, precision, partition) if width else None
        self.shared_gate = Dense(layers, 1, hidden_size) if width else None

    @property
    def linears(self) -> list[Linear]:
        return super().linears + (self.shared.linears if self.shared else [])

    @property
    def host_layers(self) -> int:
        return self.down.host_layers

    @property
    def host_bytes(self) -> int:
        return bytes_per_device(self, on_host=True)

    def with_host_layers(self, count: int) -> "MoE":
        """A copy of a module with no weights, whose last layers' experts stay in host memory."""
        routed = self.gate_up, self.down
        return replace_nodes(self, [(one, one.replace(host_layers=count)) for one in routed])

    def dense_projections(self) -> list[Dense]:
        """The small unquantized matrices that the preceding `add_norm` applies."""
        return [self.router, *([self.shared_gate] if self.shared_gate else [])]

    @jax.named_scope("moe")
    def __call__(self, inputs: LayerInput, layer: jax.Array, step: Step) -> jax.Array:
        """Return partial sums [parts, rows, hidden].

        The router's matmul is fused into the `add_norm` before this layer; see `dense_projections`.
        Its softmax and top-k are in `kernels_pallas/moe`.
        """
        config, (router_logits, *shared_logits) = self.config, inputs.dense_outputs
        x = self.gate_up.pad_input(inputs.x)
        routing = router_logits, jnp.array([self.expert_split.own_part() * self.expert_split.local])

        def run(gate_up: Matrices, down: Matrices, *rest: Any) -> jax.Array:
            routed = RoutedExperts(gate_up, down, *routing, config.chosen, config.norm_topk_prob)
            shared = SharedExpert(*rest, *shared_logits) if rest else None
            routed, indices = fetched(routed, step.tokens)
            adapters = [self.adapter(step, layer, indices)]
            adapters += [self.shared.adapter(step, layer)] if self.shared else []
            parts = _moe(step, adapters)(x, routed, shared, step.tokens)
            return self.down.outputs.unpad(parts)

        return with_matrices(self.linears, layer, run)


def _moe(step: Step, adapters: list[Adapter]) -> Callable[..., jax.Array]:
    moe = step.operations.moe
    return functools.partial(moe, adapters=adapters) if step.adaptation else moe
