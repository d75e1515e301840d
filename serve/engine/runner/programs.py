"""The model's steps, jitted for a mesh. `serve` runs them, and `plan` only compiles them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from callwright.kernels_pallas.registry import Kernels, compiler_options
from callwright.model.adapters import Adapters
from callwright.model.cache.layout import cache_specs, empty_cache
from callwright.model.sharding.parameters import (
    Parameter,
    parameters_of,
    partition_spec,
    parts_together,
    sharding_of,
)
from callwright.model.sharding.partition import MESH_AXES, shard_mapped
from callwright.model.transformer import Transformer
from callwright.sampling.logprobs import logprobs_of
from callwright.serve.engine.runner import entries, steps
from callwright.serve.engine.runner.extra_inputs import feature_shape
from callwright.serve.engine.runner.limits import EngineLimits
from callwright.serve.engine.runner.packing import FEED_WIDTH, BatchPacker, PackedBatch
from callwright.serve.engine.scheduler.host_cache import Kind

REPLICATED, BY_DEVICE = PartitionSpec(), PartitionSpec(MESH_AXES)


class EntryPrograms(NamedTuple):
    """The functions of `entries.py`, for one kind of entry."""

    copy: Any
    read: Any
    write: Any


class ModelPrograms:
    """Each program takes the weights as a flat list, so that no call has to flatten the model."""

    def __init__(
        self,
        model: Transformer,
        kernels: Kernels,
        limits: EngineLimits,
        mesh: Mesh,
        adapters: Adapters | None = None,
    ) -> None:
        self.mesh, self._model, self._limits = mesh, model, limits
        group_size = model.config.indexer.group_size if model.config.indexer else None
        self.packer = packer = BatchPacker(limits, model.config.vision is not None, group_size)
        structure, cache = jax.tree.structure(model), cache_specs(model)
        weights = self._weight_specs = list(map(partition_spec, parameters_of(model).values()))
        vocabulary = model.output_head.outputs
        by_vocabulary = PartitionSpec(None, vocabulary.mesh_axes or None)
        self.logits_width = vocabulary.held.size
        # The sampler runs on one host, so with several hosts the logits are all-gathered.
        is_one_host = len({device.process_index for device in mesh.devices.flat}) == 1
        self.logits_placement = NamedSharding(mesh, by_vocabulary if is_one_host else REPLICATED)

        def flat(step: Callable[..., Any], **given: Any) -> Callable[..., Any]:
            @functools.wraps(step, updated=())
            def run(leaves: list[jax.Array], *arguments: Any) -> Any:
                model = jax.tree.unflatten(structure, leaves)
                return step(model, *arguments, kernels=kernels, **given)

            return run

        inputs = weights, cache, REPLICATED, REPLICATED, REPLICATED

        def forward(step: Callable[..., Any], more_inputs: Any, more_outputs: Any) -> Any:
            own, rest = (*inputs, *more_inputs), (REPLICATED, cache, REPLICATED, *more_outputs)
            mapped = shard_mapped(flat(step, packer=packer), mesh, own, (by_vocabulary, *rest))
            return self._jit(mapped, own, (self.logits_placement.spec, *rest), donated=[1, 2])

        factors = adapters and jax.tree.unflatten(
            jax.tree.structure(adapters), map(partition_spec, parameters_of(adapters).values())
        )
        self.forward = forward(steps.forward, (), ())
        self.forward_controlled = forward(
            steps.forward_controlled, (REPLICATED, factors), (REPLICATED, REPLICATED)
        )
        self.draft = self.jit_per_device(
            flat(steps.draft, packer=packer),
            (*inputs, REPLICATED, REPLICATED),
            (REPLICATED, cache),
            donated=[1],
        )
        logits = shard_mapped(
            flat(Transformer.own_logits), mesh, (weights, REPLICATED), by_vocabulary
        )

        def score(leaves: list[jax.Array], hidden: jax.Array, tokens: jax.Array) -> Any:
            """Each token's log-probability, given the hidden state before it; and the logits."""
            return logprobs_of(own := logits(leaves, hidden), tokens, with_top=True), own

        scored = REPLICATED, self.logits_placement.spec
        self.score = self._jit(score, (weights, REPLICATED, REPLICATED), scored)

        def entry_programs(kind: Kind) -> EntryPrograms:
            def jit(function: Any, inputs: Any, outputs: Any, *given: Any) -> Any:
                own = functools.partial(function, kind, *given)
                return self.jit_per_device(own, (cache, *inputs), outputs, [0] * (outputs is cache))

            batch, partition = entries.arrays_of(cache, kind), model.partition
            return EntryPrograms(
                jit(entries.copy_entry, [REPLICATED] * 3, cache, partition),
                jit(entries.read_entries, [REPLICATED], batch),
                jit(entries.write_entries, [REPLICATED, REPLICATED, batch], cache, partition),
            )

        self.entries = {kind: entry_programs(kind) for kind in get_args(Kind)}
        self.spread_feed = self.jit_per_device(steps.spread_feed, (BY_DEVICE,), REPLICATED)
        self.set_page_table = self.jit_per_device(
            steps.set_page_table, (REPLICATED,) * 3, REPLICATED, donated=[0]
        )

        def empty_state() -> Any:
            """The cache, each slot's page table, and a blank feed."""
            widths = limits.pages_per_sequence, FEED_WIDTH
            tables = (jnp.zeros((limits.max_batch, width), jnp.int32) for width in widths)
            return empty_cache(model, kernels, limits.page_count, limits.state_slots), *tables

        self.empty_state = self.jit_per_device(empty_state, (), (cache, REPLICATED, REPLICATED))

    def forward_operands(self, bucket: int) -> tuple[Any, ...]:
        """The shapes and dtypes of `forward`'s arguments."""
        model = self._model
        shape: Any = jax.ShapeDtypeStruct
        parameters, ngrams = parameters_of(model).values(), model.config.ngrams

        def weight(one: Parameter) -> Any:
            # A device that is only compiled for knows no kinds of memory, but an abstract one does.
            sharding = sharding_of(one, self.mesh.abstract_mesh) if one.on_host else None
            return shape(parts_together(one), one.get_value().dtype, sharding=sharding)

        features = feature_shape(model.config, tokens := self._limits.tokens_for(bucket))
        packed = PackedBatch(
            shape((self.packer.size(bucket),), jnp.int32),
            features and shape(features, model.precision.dtype),
            ngrams and shape((len(ngrams.layers), tokens, ngrams.size), jnp.float32),
        )
        cache, page_tables, feed = jax.eval_shape(self.empty_state)
        return list(map(weight, parameters)), cache, page_tables, packed, feed

    def draft_operands(self, bucket: int) -> tuple[Any, ...]:
        *operands, feed = self.forward_operands(bucket)
        shape = self._limits.tokens_for(bucket), self._model.config.hidden_size
        hidden = jax.ShapeDtypeStruct(shape, jnp.float32)
        return *operands, (feed, feed), hidden, jax.ShapeDtypeStruct((), jnp.bool_)

    def jit_per_device(
        self,
        function: Callable[..., Any],
        in_specs: tuple[Any, ...],
        out_specs: Any,
        donated: Sequence[int] = (),
    ) -> Any:
        """Jit a function that is written for one device's shard."""
        mapped = shard_mapped(function, self.mesh, in_specs, out_specs)
        return self._jit(mapped, in_specs, out_specs, donated)

    def _jit(
        self, function: Any, in_specs: tuple[Any, ...], out_specs: Any, donated: Sequence[int] = ()
    ) -> Any:
        def placed(spec: Any) -> Any:
            if spec is not self._weight_specs:
                return NamedSharding(self.mesh, spec)
            weights = parameters_of(self._model).values()  # those on the host bring their placement
            return [None if one.on_host else sharding_of(one, self.mesh) for one in weights]

        inputs, outputs = jax.tree.map(
            placed, (in_specs, out_specs), is_leaf=lambda one: one is self._weight_specs
        )
        return jax.jit(
            function,
            in_shardings=inputs,
            out_shardings=outputs,
            donate_argnums=donated,
            compiler_options=compiler_options(self.mesh.devices.flat[0].platform),
        )
