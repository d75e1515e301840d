"""Which kernels exist, and for which devices. `selection.py` checks them and chooses.

A kernel is a function in its operation's folder and a row in `KERNELS`. A new kind of device is a
row in `BACKENDS`. Where a back end has no row for an operation, the plain JAX reference runs.
"""

import dataclasses
import functools
import importlib
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax

from callwright.kernels_pallas.add_norm import Normalized
from callwright.kernels_pallas.add_norm.reference import add_norm
from callwright.kernels_pallas.checks.workload import Workload
from callwright.kernels_pallas.common.gpu import AMPERE, H100, HOPPER, Gpu, capability_of
from callwright.kernels_pallas.common.interpreter import run_on_used_weights
from callwright.kernels_pallas.common.kernel import Kernel
from callwright.kernels_pallas.common.kernel import with_options as with_options
from callwright.kernels_pallas.common.operands import MAX_DECODE_TOKENS
from callwright.kernels_pallas.common.weight import round_up
from callwright.kernels_pallas.delta_net import DeltaState
from callwright.kernels_pallas.delta_net.reference import delta_net
from callwright.kernels_pallas.gated_attention.reference import gated_attention
from callwright.kernels_pallas.gated_delta import DeltaKernel
from callwright.kernels_pallas.grouped_matmul import MatmulKernel, activations, integer
from callwright.kernels_pallas.moe.reference import moe
from callwright.kernels_pallas.paged_attention import AttentionKernel, KVPages
from callwright.kernels_pallas.projection.reference import projection

MIN_8BIT_PREFILL_TOKENS = 256
_FUSED_ROW_MULTIPLE = 8  # the tensor cores' narrowest operand


class Backend(NamedTuple):
    min_jax: tuple[int, ...] = ()
    hardware: str | None = None
    """The devices that `runs_on` accepts, in words. None for a back end that needs none."""
    runs_on: Callable[[Any], bool] = lambda device: False
    shares: str | None = None
    """Another back end, whose rows in `KERNELS` this one runs."""
    interpret_option: Callable[[], Any] | None = None
    """For an interpreter, what to pass its kernels as `interpret`."""
    may_use_wgmma: bool = True


def _gpu_interpreter() -> Any:
    return importlib.import_module("jax.experimental.pallas.mosaic_gpu").InterpretGPUParams()


BACKENDS = {  # a device gets the first that runs on it
    "xla": Backend(),
    "pallas-tpu": Backend((0, 11, 2), "a TPU", lambda device: device.platform == "tpu"),
    "pallas-gpu": Backend((0, 11, 2), "a Hopper GPU", lambda one: capability_of(one) == HOPPER),
    "pallas-mma": Backend(
        (0, 11, 2),
        "an NVIDIA GPU of compute capability 8.0 or later",
        lambda device: capability_of(device) >= AMPERE,
        shares="pallas-gpu",
        may_use_wgmma=False,
    ),
    "interpret": Backend((0, 11, 2), shares="pallas-tpu", interpret_option=lambda: True),
    "interpret-gpu": Backend((0, 12, 1), shares="pallas-gpu", interpret_option=_gpu_interpreter),
}


class Operation(NamedTuple):
    kernel_type: type[Kernel]
    is_used: Callable[[Workload], Any]
    needs: str | None = None
    """An operation that must be on the same back end, because they share a memory layout."""
    fallback: str | None = None
    """An operation whose kernel stands in if this one's fails. By default the reference does."""


OPERATIONS = {
    "grouped_matmul": Operation(MatmulKernel, lambda model: True),
    "paged_attention": Operation(AttentionKernel, lambda model: True),
    "gated_delta": Operation(DeltaKernel, lambda model: model.delta_heads),
    "add_norm": Operation(Kernel, lambda model: model.layers and model.layers.norms),
    "projection": Operation(Kernel, lambda model: model.layers and model.layers.projections),
    "moe": Operation(Kernel, lambda model: model.layers and model.layers.mlps),
    "gated_attention": Operation(
        Kernel, lambda model: model.layers and model.layers.turned_size, "paged_attention"
    ),
    "delta_net": Operation(Kernel, lambda model: model.layers and model.delta_heads, "gated_delta"),
    "prefill_matmul": Operation(
        MatmulKernel,
        lambda model: model.quantize_activations != "off",
        needs="grouped_matmul",
        fallback="grouped_matmul",
    ),
}


class KernelEntry(NamedTuple):
    operation: str
    backend: str
    function: str
    """Its path within this package. It is imported on demand, since Pallas needs a recent JAX."""
    options: Mapping[str, Any] = {}
    supports: Callable[[Workload, str, Gpu], bool] | None = None
    """Given a workload, a platform and a GPU's figures, for a kernel that serves only some."""
    constants: Mapping[str, Any] = {}
    """The extra fields of the operation's `kernel_type`. By default they come from the function's
    module: `page_size` is its PAGE_SIZE, which may be a dict by platform, or else the result of its
    `page_size_for(gpu)`."""


def _has_8bit_weights(model: Workload, has_fp8: bool) -> bool:
    return any(activations.suits(one, model.dtype, has_fp8) for one in model.weights)


def _is_int8_on_a_cpu(model: Workload, platform: str, _: Gpu) -> bool:
    return platform == "cpu" and all(integer.suits(one, model.dtype) for one in model.weights)


def _is_8bit_forced(model: Workload, platform: str, _: Gpu) -> bool:
    """Plain JAX only emulates the rounding, which is slower, so it has to be asked for."""
    return model.quantize_activations == "on" and _has_8bit_weights(model, platform != "tpu")


_PDL, _8BIT = {"dependent_launch": True}, {"quantize_x": True}

# fmt: off
KERNELS = (  # the first row that fits is taken
    KernelEntry("grouped_matmul", "xla", "grouped_matmul.reference.grouped_matmul"),
    KernelEntry("paged_attention", "xla", "paged_attention.reference.paged_attention"),
    KernelEntry("gated_delta", "xla", "gated_delta.reference.gated_delta"),
    KernelEntry("prefill_matmul", "xla", "grouped_matmul.reference.grouped_matmul",
                _8BIT, _is_8bit_forced),
    KernelEntry("prefill_matmul", "xla", "grouped_matmul.integer.prefill_matmul",
                supports=_is_int8_on_a_cpu, constants={"tile_rows": integer.PREFILL_TILE_ROWS}),

    KernelEntry("grouped_matmul", "pallas-tpu", "grouped_matmul.tpu.grouped_matmul"),
    KernelEntry("paged_attention", "pallas-tpu", "paged_attention.tpu.paged_attention"),
    KernelEntry("gated_delta", "pallas-tpu", "gated_delta.tpu.gated_delta"),
    KernelEntry("prefill_matmul", "pallas-tpu", "grouped_matmul.tpu.grouped_matmul",
                _8BIT, lambda model, *_: _has_8bit_weights(model, has_fp8=False)),

    KernelEntry("grouped_matmul", "pallas-gpu", "grouped_matmul.gpu.grouped_matmul"),
    KernelEntry("paged_attention", "pallas-gpu", "paged_attention.gpu.paged_attention"),
    KernelEntry("gated_delta", "pallas-gpu", "gated_delta.gpu.gated_delta"),
    KernelEntry("prefill_matmul", "pallas-gpu", "grouped_matmul.gpu.grouped_matmul",
                _8BIT, lambda model, _, gpu: _has_8bit_weights(model, gpu.has_fp8)),
    KernelEntry("add_norm", "pallas-gpu", "add_norm.gpu.add_norm", _PDL),
    KernelEntry("projection", "pallas-gpu", "projection.gpu.projection", _PDL),
    KernelEntry("moe", "pallas-gpu", "moe.gpu.moe", _PDL),
    KernelEntry("gated_attention", "pallas-gpu", "gated_attention.gpu.gated_attention", _PDL),
    KernelEntry("delta_net", "pallas-gpu", "delta_net.gpu.delta_net", _PDL),
)
# fmt: on


class Operations(NamedTuple):
    """The fused operations that a model calls. Each one's folder gives its signature."""

    add_norm: Callable[..., Normalized]
    projection: Callable[..., list[jax.Array]]
    moe: Callable[..., jax.Array]
    gated_attention: Callable[..., tuple[jax.Array, KVPages]]
    delta_net: Callable[..., tuple[jax.Array, DeltaState]]


REFERENCES = Operations(add_norm, projection, moe, gated_attention, delta_net)


@dataclasses.dataclass(frozen=True)
class Kernels:
    """The kernels that one model runs on."""

    grouped_matmul: MatmulKernel
    paged_attention: AttentionKernel
    gated_delta: DeltaKernel | None = None
    prefill_matmul: MatmulKernel | None = None
    """The grouped matmul with 8-bit activations."""
    fused: Mapping[str, Kernel] = dataclasses.field(default_factory=dict)
    """Kernels for whole `Operations`. Like the references, they are given the kernels above."""

    @classmethod
    def of(cls, by_operation: Mapping[str, Any]) -> "Kernels":
        fused = {name: one for name, one in by_operation.items() if name in Operations._fields}
        return cls(**{k: v for k, v in by_operation.items() if k not in fused}, fused=fused)

    def fuses(self, tokens: int) -> bool:
        """Whether a step of this size runs on fused decode kernels."""
        return bool(self.fused) and tokens <= MAX_DECODE_TOKENS

    def unrolls(self, tokens: int) -> bool:
        """Whether to unroll a step's layers. Never when interpreted: it would compile slowly."""
        is_native = any(BACKENDS[one.implementation].hardware for one in self.fused.values())
        return is_native and self.fuses(tokens)

    def rows_for(self, tokens: int) -> int:
        """The number of rows that a step's arrays must be padded to."""
        return round_up(tokens, _FUSED_ROW_MULTIPLE) if self.fuses(tokens) else tokens

    def operations(self, tokens: int, *, quantize_activations: bool = True) -> Operations:
        """The fused operations for a step of this size, each bound to its basic kernel."""
        is_8bit = quantize_activations and tokens >= MIN_8BIT_PREFILL_TOKENS
        matmul = (is_8bit and self.prefill_matmul) or self.grouped_matmul
        own = REFERENCES._replace(**{name: kernel.run for name, kernel in self.fused.items()})
        return Operations(
            own.add_norm,
            functools.partial(own.projection, matmul=matmul),
            functools.partial(own.moe, matmul=matmul),
            functools.partial(own.gated_attention, attend=self.paged_attention.run),
            functools.partial(own.delta_net, rule=self.gated_delta and self.gated_delta.run),
        )

    def report(self) -> dict[str, dict[str, str]]:
        return {
            operation: {"implementation": kernel.implementation, "reason": kernel.reason}
            for operation, kernel in (vars(self) | dict(self.fused)).items()
            if isinstance(kernel, Kernel)
        }


def load_kernel(
    operation: str, backend: str, platform: str, workload: Workload | None = None, gpu: Gpu = H100
) -> Kernel | None:
    """A back end's kernel, unchecked. None if it has none for this operation and workload."""
    own = BACKENDS[backend]
    gpu = dataclasses.replace(gpu, may_use_wgmma=own.may_use_wgmma)
    for entry in KERNELS:
        if (entry.operation, entry.backend) == (operation, own.shares or backend) and (
            entry.supports is None or (workload and entry.supports(workload, platform, gpu))
        ):
            break
    else:
        return None
    path, _, name = entry.function.rpartition(".")
    module = importlib.import_module(f"{__package__}.{path}")
    run, options = getattr(module, name), dict(entry.options)
    if "platform" in inspect.signature(run).parameters:
        options["platform"] = platform
    if entry.backend == "pallas-gpu":
        options["gpu"] = gpu
    if own.interpret_option:
        options["interpret"] = own.interpret_option()
        run = functools.partial(run_on_used_weights, run)

    def constant(name: str) -> Any:
        if derive := getattr(module, f"{name}_for", None):
            return derive(gpu)
        declared = getattr(module, name.upper(), getattr(module, name, None))
        value = entry.constants.get(name, declared)
        return value[platform] if isinstance(value, dict) else value

    kernel_type = OPERATIONS[operation].kernel_type
    extra_fields = dataclasses.fields(kernel_type)[len(dataclasses.fields(Kernel)) :]
    constants = {field.name: constant(field.name) for field in extra_fields}
    return with_options(kernel_type(backend, "", run, **constants), **options)


def kernels_for(backend: str, platform: str, gpu: Gpu = H100) -> Kernels:
    """A back end's kernels, unchecked and with no 8-bit prefill. Serving uses `select_kernels`."""
    loaded = {
        name: load_kernel(name, backend, platform, gpu=gpu) or load_kernel(name, "xla", platform)
        for name in OPERATIONS
    }
    return Kernels.of({name: kernel for name, kernel in loaded.items() if kernel})


def native_kernels(device: Any) -> Kernels:
    """`kernels_for` a device's best back end."""
    return kernels_for(backend_of(device) or "xla", device.platform, gpu_of(device))


def backend_of(device: Any) -> str | None:
    """The best back end for a device, if any has kernels for it."""
    return next((name for name, backend in BACKENDS.items() if backend.runs_on(device)), None)


def gpu_of(device: Any) -> Gpu:
    """On any other device, only an interpreter runs the GPU kernels."""
    return Gpu.of(device) if capability_of(device) >= AMPERE else H100


def compiler_options(platform: str) -> dict[str, Any]:
    """What to give `jax.jit` for a function that calls the kernels."""
    if platform == "gpu":
        # The cache fills the memory, so XLA would try to save a few bytes by computing the tile
        # plan again in every layer. That added 189 launches to a decode step of Qwen3-30B-A3B.
        return {"xla_disable_hlo_passes": "rematerialization"}
    if platform != "cpu":
        return {}
    # By default XLA splits a reduction in two or sends it to a library. Either way it first copies
    # the operand, a whole weight matrix. Without that it makes one pass, 2.5 times as fast.
    skipped_passes = ["tree_reduction_rewriter", "small-while-loop-hoisting"]
    if jax.__version_info__ < (0, 11):
        # That pass widens a whole bfloat16 stack of weights in order to slice out one layer.
        skipped_passes.append("float-normalization-bf16")
    return {
        "xla_cpu_experimental_ynn_fusion_type": "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT",
        "xla_disable_hlo_passes": ",".join(skipped_passes),
        "xla_cpu_prefer_vector_width": 512,
    }
