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
from callwright.kernels_pallas.common.kernel import Implementation, Kernel
from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS, Matrices
from callwright.kernels_pallas.common.weight import Weight, round_up
from callwright.kernels_pallas.delta_net import DeltaState
from callwright.kernels_pallas.delta_net.reference import delta_net
from callwright.kernels_pallas.gated_attention.reference import gated_attention
from callwright.kernels_pallas.gated_delta.schedule import GatedDelta
from callwright.kernels_pallas.grouped_matmul import MatmulKernel
from callwright.kernels_pallas.moe.reference import moe
from callwright.kernels_pallas.paged_attention import KVPages, PagedAttention
from callwright.kernels_pallas.projection.reference import projection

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


REFERENCES = Operations(add_norm, projection, moe, gated_attention, delta_net)


@dataclass(frozen=True)
class Kernels:
    grouped_matmul: MatmulKernel
    paged_attention: AttentionKernel
    gated_delta: DeltaKernel | None
    """None for a model that has no use for it."""
    prefill_matmul: MatmulKernel | None = None
    """The grouped matmul with 8-bit activations."""
    fused: Mapping[str, Kernel] = field(default_factory=dict)
    """Kernels for whole `Operations`. Like the references, they are given the kernels above."""

    def fuses(self, tokens: int) -> bool:
        return bool(self.fused) and tokens <= MAX_DECODE_TOKENS

    def unrolls(self, tokens: int) -> bool:
        """Whether to unroll a step's layers. Never when interpreted: it would compile slowly."""
        is_native = any(one.implementation == "pallas-gpu" for one in self.fused.values())
        return is_native and self.fuses(tokens)

    def rows_for(self, tokens: int) -> int:
        """What the operations need a step's arrays to be padded to."""
        return round_up(tokens, _FUSED_ROW_MULTIPLE) if self.fuses(tokens) else tokens

    def operations(self, tokens: int) -> Operations:
        """For a step of this size."""
        matmul = (tokens >= PREFILL_TOKENS and self.prefill_matmul) or self.grouped_matmul
        rule: Any = self.gated_delta and self.gated_delta.run
        own = REFERENCES._replace(**{name: kernel.run for name, kernel in self.fused.items()})
        return Operations(
            own.add_norm,
            functools.partial(own.projection, matmul=matmul),
            functools.partial(own.moe, matmul=matmul),
            functools.partial(own.gated_attention, attend=self.paged_attention.run),
            functools.partial(own.delta_net, rule=rule),
        )

    def report(self) -> dict[str, dict[str, str]]:
        return {
            operation: {"implementation": kernel.implementation, "reason": kernel.reason}
            for operation, kernel in (vars(self) | dict(self.fused)).items()
            if isinstance(kernel, Kernel)
        }


def matmul_kernel(implementation: Implementation, platform: str, reason: str = "") -> MatmulKernel:
    module, run = _load("grouped_matmul", implementation, platform)
    if implementation.startswith("interpret"):
        run = functools.partial(_run_on_chosen, run)
    heights = module.TILE_ROWS[platform] if implementation == "xla" else module.TILE_ROWS
    together = None
    if hasattr(module, "run_together"):
        together = functools.partial(module.run_together, **_options(implementation, platform))
    return MatmulKernel(implementation, reason, run, heights, together)


def attention_kernel(
    implementation: Implementation, platform: str, reason: str = ""
) -> AttentionKernel:
    module, run = _load("paged_attention", implementation, platform)
    return AttentionKernel(implementation, reason, run, module.PAGE_SIZE, module.HEAD_ALIGNMENT)


def delta_kernel(implementation: Implementation, platform: str, reason: str = "") -> DeltaKernel:
    module, run = _load("gated_delta", implementation, platform)
    return DeltaKernel(implementation, reason, run, module.HEAD_ALIGNMENT)


def has_fused_kernels(implementation: Implementation) -> bool:
    return _MODULES[implementation] == "gpu"


def fused_kernel(operation: str, implementation: Implementation, reason: str = "") -> Kernel:
    _, run = _load(operation, implementation, "gpu")
    if implementation == "pallas-gpu":
        return Kernel(implementation, reason, functools.partial(run, dependent_launch=True))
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
    calls = {name: one for name, one in vars(kernel).items() if callable(one)}
    return dataclasses.replace(
        kernel, **{k: functools.partial(v, **options) for k, v in calls.items()}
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


def _run_on_own_layer(run: Any, *operands: Any, **options: Any) -> Any:
    """Likewise for a fused kernel."""

    def spare(one: Any) -> Any:
        is_large = isinstance(one, Matrices) and one.stack.values.size > _MOST_INTERPRETED_WEIGHTS
        return one.alone() if is_large else one

    return run(*jax.tree.map(spare, operands, is_leaf=lambda x: isinstance(x, Matrices)), **options)


def _load(operation: str, implementation: Implementation, platform: str) -> tuple[Any, Any]:
    # Imported on demand: the plain path runs on a JAX too old for the Pallas kernels.
    module = importlib.import_module(f"{__package__}.{operation}.{_MODULES[implementation]}")
    run = getattr(module, operation)
    return module, functools.partial(run, **_options(implementation, platform))


def _options(implementation: Implementation, platform: str) -> dict[str, Any]:
    if implementation == "interpret-gpu":
        return {"interpret": importlib.import_module(_MOSAIC_GPU).InterpretGPUParams()}
    options: dict[str, dict[str, Any]] = {
        "xla": {"platform": platform},
        "interpret": {"interpret": True},
    }
    return options.get(implementation, {})
