"""An implementation of each operation, with what its callers must know about it."""

import functools
import importlib
from dataclasses import dataclass
from typing import Any, Literal

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.gated_delta import GatedDelta
from callwright.kernels_pallas.grouped_matmul import GroupedMatmul
from callwright.kernels_pallas.paged_attention import PagedAttention
from callwright.kernels_pallas.weight import Weight

Implementation = Literal["xla", "pallas-tpu", "pallas-gpu", "interpret", "interpret-gpu"]

_MOST_INTERPRETED_WEIGHTS = 1 << 23
_MODULES = {
    "xla": "reference",
    "pallas-tpu": "tpu",
    "interpret": "tpu",
    "pallas-gpu": "gpu",
    "interpret-gpu": "gpu",
}


@dataclass(frozen=True)
class MatmulKernel:
    implementation: Implementation
    reason: str
    run: GroupedMatmul
    tile_heights: tuple[int, ...]

    def tile_rows(self, rows: int, groups: int) -> int:
        """The tile height for this many rows, spread over this many groups."""
        # A little above the mean, since a group that spills over reads its weights twice.
        return min(self.tile_heights, key=lambda height: abs(height - 1.25 * rows / groups))


@dataclass(frozen=True)
class AttentionKernel:
    implementation: Implementation
    reason: str
    run: PagedAttention
    page_size: int
    head_alignment: int
    """Heads are padded to a multiple of this size, in the cache too."""


@dataclass(frozen=True)
class DeltaKernel:
    implementation: Implementation
    reason: str
    run: GatedDelta
    head_alignment: int


@dataclass(frozen=True)
class Kernels:
    grouped_matmul: MatmulKernel
    paged_attention: AttentionKernel
    gated_delta: DeltaKernel | None
    """None for a model that has no use for it."""

    def report(self) -> dict[str, dict[str, str]]:
        return {
            operation: {"implementation": kernel.implementation, "reason": kernel.reason}
            for operation, kernel in vars(self).items()
            if kernel
        }


def matmul_kernel(implementation: Implementation, platform: str, reason: str = "") -> MatmulKernel:
    module, run = _load("grouped_matmul", implementation, platform)
    if implementation.startswith("interpret"):
        run = functools.partial(_run_on_chosen, run)
    heights = module.TILE_ROWS[platform] if implementation == "xla" else module.TILE_ROWS
    return MatmulKernel(implementation, reason, run, heights)


def attention_kernel(
    implementation: Implementation, platform: str, reason: str = ""
) -> AttentionKernel:
    module, run = _load("paged_attention", implementation, platform)
    return AttentionKernel(implementation, reason, run, module.PAGE_SIZE, module.HEAD_ALIGNMENT)


def delta_kernel(implementation: Implementation, platform: str, reason: str = "") -> DeltaKernel:
    module, run = _load("gated_delta", implementation, platform)
    return DeltaKernel(implementation, reason, run, module.HEAD_ALIGNMENT)


def kernels_for(implementation: Implementation, platform: str, reason: str = "") -> Kernels:
    """One implementation of every operation, unchecked. `selection` is the careful way in."""
    return Kernels(
        matmul_kernel(implementation, platform, reason),
        attention_kernel(implementation, platform, reason),
        delta_kernel(implementation, platform, reason),
    )


def compiler_options(platform: str) -> dict[str, Any]:
    """What to give `jax.jit` for a function that calls the kernels."""
    if platform != "cpu":
        return {}
    # By default a sum is split in two or sent to a library, and either way its operand, a whole
    # matrix of weights, is first copied. Left alone it is one pass: 2.5 times as quick.
    skipped_passes = ["tree_reduction_rewriter", "small-while-loop-hoisting"]
    if jax.__version_info__ < (0, 11):
        # There, it widens all of a bfloat16 array in order to slice it: the weights, every layer.
        skipped_passes.append("float-normalization-bf16")
    return {
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_disable_hlo_passes": ",".join(skipped_passes),
        "xla_cpu_prefer_vector_width": 512,
    }


def _run_on_chosen(
    run: Any, x: jax.Array, weight: Weight, groups: jax.Array, *rest: Any, **options: Any
) -> Any:
    """An interpreter copies its operands on every call, so spare it a real model's whole stack."""
    if weight.values.size > _MOST_INTERPRETED_WEIGHTS and len(groups) < len(weight.values):
        weight, groups = weight.map(lambda part: part[groups]), jnp.arange(len(groups))
    return run(x, weight, groups, *rest, **options)


def _load(operation: str, implementation: Implementation, platform: str) -> tuple[Any, Any]:
    # Imported on demand: the plain path runs on a JAX too old for the Pallas kernels.
    module = importlib.import_module(f"{__package__}.{operation}.{_MODULES[implementation]}")
    options: dict[str, Any] = {}
    if implementation == "xla":
        options["platform"] = platform
    elif implementation == "interpret":
        options["interpret"] = True
    elif implementation == "interpret-gpu":
        options["interpret"] = module.plgpu.InterpretGPUParams()
    return module, functools.partial(getattr(module, operation), **options)
