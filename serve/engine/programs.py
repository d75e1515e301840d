"""The model's steps, jitted for a mesh. `serve` runs them, and `plan` only compiles them."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from callwright.kernels_pallas.kernels import Kernels, compiler_options
from callwright.model.cache import copy_slot
from callwright.model.cache_layout import cache_specs, empty_cache
from callwright.model.drafting import draft
from callwright.model.parameters import parameters_of, partition_spec
from callwright.model.sharding import on_each_device
from callwright.model.transformer import Transformer
from callwright.serve.engine import steps
from callwright.serve.engine.limits import Limits

WHOLE = PartitionSpec()


class Programs:
    """The model's steps take its leaves, so that no call has to flatten it."""

    def __init__(self, model: Transformer, kernels: Kernels, limits: Limits, mesh: Mesh) -> None:
        self._mesh = mesh
        structure, cache = jax.tree.structure(model), cache_specs(model)
        weights = [partition_spec(one) for one in parameters_of(model).values()]

        def flat(step: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(step, updated=())
            def run(leaves: list[jax.Array], *arguments: Any) -> Any:
                return step(jax.tree.unflatten(structure, leaves), *arguments, kernels=kernels)

            return run

        self.forward = self.jit(
            flat(steps.forward), (weights, cache, WHOLE), (WHOLE, WHOLE, cache), donated=[1]
        )
        self.score = self.jit(flat(steps.score), (weights, WHOLE, WHOLE), WHOLE)
        self.draft = self.jit(
            flat(draft), (weights, cache, WHOLE, WHOLE), (WHOLE, cache), donated=[1]
        )
        self.copy_slot = self.jit(
            copy_slot, (cache.recurrent, WHOLE, WHOLE), cache.recurrent, donated=[0]
        )
        self.empty_cache = self.jit(
            lambda: empty_cache(model, kernels, limits.page_count, limits.state_slots), (), cache
        )

    def jit(
        self,
        function: Callable[..., Any],
        in_specs: tuple[Any, ...],
        out_specs: Any,
        donated: Sequence[int] = (),
    ) -> Any:
        mesh = self._mesh
        inputs, outputs = jax.tree.map(
            lambda spec: NamedSharding(mesh, spec), (in_specs, out_specs)
        )
        return jax.jit(
            on_each_device(function, mesh, in_specs, out_specs),
            in_shardings=inputs,
            out_shardings=outputs,
            donate_argnums=donated,
            compiler_options=compiler_options(mesh.devices.flat[0].platform),
        )
