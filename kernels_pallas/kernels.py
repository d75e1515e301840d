"""An implementation of each operation, with what its callers must know about it."""

import dataclasses
import functools
import importlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.add_norm import Normalized
from callwright.kernels_pallas.add_norm.reference import add_norm
from callwright.kernels_pallas.delta_net import DeltaState
from callwright.kernels_pallas.delta_net.reference import delta_net
from callwright.kernels_pallas.gated_attention.reference import gated_attention
from callwright.kernels_pallas.gated_delta.schedule import GatedDelta
from callwright.kernels_pallas.grouped_matmul import MatmulKernel
from callwright.kernels_pallas.implementation import Implementation, Kernel
from callwright.kernels_pallas.moe.reference import moe
from callwright.kernels_pallas.operands import Matrices
from callwright.kernels_pallas.paged_attention import KVPages, PagedAttention
from callwright.kernels_pallas.projection.reference import projection
from callwright.kernels_pallas.weight import Weight, round_up

FUSED_TOKENS = 64
"""The largest step that takes the fused kernels."""
PREFILL_TOKENS = 256
"""The smallest step that takes `prefill_matmul`."""

_FUSED_ROW_MULTIPLE = 8  # wgmma's narrowest operand
_MOST_INTERPRETED_WEIGHTS = 1 << 23
_MOSAIC_GPU = "jax.experimental.pallas.mosaic_gpu"
_MODULES = {
    "xla": "reference",
    "pallas-tpu": "tpu",
    "interpret": "tpu",
    "pallas-gpu": "gpu",
    "interpret-gpu": "gpu",
}


@dataclass(frozen=True)
class AttentionKernel(Kernel):
    run: PagedAttention
    page_size: int
    head_alignment: int
    """Heads are padded to a multiple of this size, in the cache too."""


@dataclass(frozen=True)
class DeltaKernel(Kernel):
    run: GatedDelta
    head_alignment: int


class Operations(NamedTuple):
    """What a model calls. Each has a folder of the same name, which gives its signature."""

    add_norm: Callable[..., Normalized]
    projection: Callable[..., list[jax.Array]]
    moe: Callable[..., jax.Array]
    gated_attention: Callable[..., tuple[jax.Array, KVPages]]
    delta_net: Callable[..., tuple[jax.Array, DeltaState]]


@dataclass(frozen=True)
class Kernels:
    grouped_matmul: MatmulKernel
    paged_attention: AttentionKernel
    gated_delta: DeltaKernel | None
    """None for a model that has no use for it."""
    prefill_matmul: MatmulKernel | None = None
    """The grouped matmul with 8-bit activations."""
    fused: Mapping[str, Kernel] = field(default_factory=dict)
    """Kernels for whole `Operations`. Any other is its reference, around the kernels above."""

    def fuses(self, tokens: int) -> bool:
        return bool(self.fused) and tokens <= FUSED_TOKENS

    def rows_for(self, tokens: int) -> int:
        """What the operations need a step's arrays to be padded to."""
        return round_up(tokens, _FUSED_ROW_MULTIPLE) if self.fuses(tokens) else tokens

    def operations(self, tokens: int) -> Operations:
        """For a step of this size."""
        matmul = (tokens >= PREFILL_TOKENS and self.prefill_matmul) or self.grouped_matmul
        rule: Any = self.gated_delta and self.gated_delta.run
        references = Operations(
            add_norm,
            functools.partial(projection, matmul=matmul),
            functools.partial(moe, matmul=matmul),
            functools.partial(gated_attention, attend=self.paged_attention.run),
            functools.partial(delta_net, rule=rule),
        )
        fused = self.fused if self.fuses(tokens) else {}
        return references._replace(**{name: kernel.run for name, kernel in fused.items()})

    def report(self) -> dict[str, dict[str, str]]:
        return {
            operation: {"implementation": kernel.implementation, "reason": kernel.reason}
            for operation, kernel in (vars(self) | dict(self.fused)).items()
            if isinstance(kernel, Kernel)
        }


def matmul_kernel(
    implementation: Implementation, platform: str, reason: str = "", **options: Any
) -> MatmulKernel:
    module, run = _load("grouped_matmul", implementation, platform, options)
    if implementation.startswith("interpret"):
        run = functools.partial(_run_on_chosen, run)
    heights = module.TILE_ROWS[platform] if implementation == "xla" else module.TILE_ROWS
    return MatmulKernel(implementation, reason, run, heights)


def attention_kernel(
    implementation: Implementation, platform: str, reason: str = ""
) -> AttentionKernel:
    module, run = _load("paged_attention", implementation, platform, {})
    return AttentionKernel(implementation, reason, run, module.PAGE_SIZE, module.HEAD_ALIGNMENT)


def delta_kernel(implementation: Implementation, platform: str, reason: str = "") -> DeltaKernel:
    module, run = _load("gated_delta", implementation, platform, {})
    return DeltaKernel(implementation, reason, run, module.HEAD_ALIGNMENT)


def has_fused_kernels(implementation: Implementation) -> bool:
    return _MODULES[implementation] == "gpu"


def fused_kernel(operation: str, implementation: Implementation, reason: str = "") -> Kernel:
    if implementation == "pallas-gpu":
        _, run = _load(operation, implementation, "gpu", {"dependent_launch": True})
        return Kernel(implementation, reason, run)
    _, run = _load(operation, implementation, "cpu", {})
    return Kernel(implementation, reason, functools.partial(_run_on_own_layer, run))


def kernels_for(implementation: Implementation, platform: str, reason: str = "") -> Kernels:
    """One implementation of every operation, unchecked. `selection` is the careful way in."""
    fused = Operations._fields if has_fused_kernels(implementation) else ()
    return Kernels(
        matmul_kernel(implementation, platform, reason),
        attention_kernel(implementation, platform, reason),
        delta_kernel(implementation, platform, reason),
        fused={name: fused_kernel(name, implementation, reason) for name in fused},
    )


def with_options(kernel: Any, **options: Any) -> Any:
    """The same kernel, always called with these."""
    return dataclasses.replace(kernel, run=functools.partial(kernel.run, **options))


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


def _run_on_own_layer(run: Any, *operands: Any, **options: Any) -> Any:
    """Likewise for a fused kernel."""

    def spare(one: Any) -> Any:
        is_large = isinstance(one, Matrices) and one.stack.values.size > _MOST_INTERPRETED_WEIGHTS
        return one.alone() if is_large else one

    return run(*jax.tree.map(spare, operands, is_leaf=lambda x: isinstance(x, Matrices)), **options)


def _load(
    operation: str, implementation: Implementation, platform: str, options: dict[str, Any]
) -> tuple[Any, Any]:
    # Imported on demand: the plain path runs on a JAX too old for the Pallas kernels.
    module = importlib.import_module(f"{__package__}.{operation}.{_MODULES[implementation]}")
    if implementation == "xla":
        options["platform"] = platform
    elif implementation == "interpret":
        options["interpret"] = True
    elif implementation == "interpret-gpu":
        options["interpret"] = importlib.import_module(_MOSAIC_GPU).InterpretGPUParams()
    return module, functools.partial(getattr(module, operation), **options)
