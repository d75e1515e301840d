"""Chooses each operation's implementation for the device at hand, and says why."""

import dataclasses
import logging
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from callwright.kernels_pallas.errors import KernelError
from callwright.kernels_pallas.kernels import (
    AttentionKernel,
    DeltaKernel,
    Implementation,
    Kernels,
    MatmulKernel,
    attention_kernel,
    delta_kernel,
    kernels_for,
    matmul_kernel,
)
from callwright.kernels_pallas.samples import (
    random_attention,
    random_delta,
    random_normal,
    random_weight,
)
from callwright.kernels_pallas.weight import ALIGNMENT, Weight, pad_axis, round_up

KernelChoice = Literal["auto", "xla", "pallas", "interpret", "interpret-gpu"]
_Kernel = TypeVar("_Kernel", MatmulKernel, AttentionKernel, DeltaKernel)

_PALLAS_JAX = (0, 11, 2)
_GPU_INTERPRETER_JAX = (0, 12, 1)  # earlier ones cannot take a wgmma operand from registers
_CHECKED_OUTPUTS = 2048
_FULL_STEP_OUTPUTS = 256 * ALIGNMENT  # over all tiles; enough to occupy a GPU without a split

logger = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class Workload:
    """The shapes and formats that a model will ask of the kernels."""

    weights: Sequence[Weight]
    heads: int
    kv_heads: int
    head_size: int
    dtype: DTypeLike
    delta_heads: tuple[int, int, int, int] | None = None
    """Key heads, value heads, and the size of each kind."""
    has_fp8_cache: bool = False


@dataclasses.dataclass(frozen=True)
class Trial:
    """What a kernel must pass to be chosen."""

    verdict: str
    run: Callable[[Callable[..., Any], Callable[..., Any], Sequence[Any]], None]
    """(kernel, reference, operands). It raises if the kernel is unfit."""


def _compare(
    kernel: Callable[..., Any], reference: Callable[..., Any], operands: Sequence[Any]
) -> None:
    results = (jax.tree.leaves(jax.jit(one)(*operands)) for one in (kernel, reference))
    for actual, expected in zip(*results, strict=True):
        _require_close(actual, expected)


COMPARISON = Trial("matches plain JAX on", _compare)


def select_kernels(
    choice: KernelChoice, workload: Workload, device: Any = None, trial: Trial = COMPARISON
) -> Kernels:
    device = device or jax.local_devices()[0]
    kernels = _select(choice, workload, device, trial)
    return kernels if workload.delta_heads else dataclasses.replace(kernels, gated_delta=None)


def check_choice(choice: KernelChoice, device: Any) -> None:
    """Refuse what no workload could make possible."""
    if choice not in get_args(KernelChoice):
        raise KernelError(f"kernels must be one of {get_args(KernelChoice)}, not {choice!r}")
    obstacles = {
        "pallas": _obstacle_to_pallas(device),
        "interpret": _old_jax(_PALLAS_JAX),
        "interpret-gpu": _old_jax(_GPU_INTERPRETER_JAX),
    }
    if obstacle := obstacles.get(choice):
        raise KernelError(f"--kernels {choice} cannot run: {obstacle}")


def _select(choice: KernelChoice, workload: Workload, device: Any, trial: Trial) -> Kernels:
    check_choice(choice, device)
    if choice == "xla":
        return kernels_for("xla", device.platform, "asked for")
    if choice in ("interpret", "interpret-gpu"):
        return kernels_for(choice, device.platform, "asked for; slow, and meant for debugging")
    if obstacle := _obstacle_to_pallas(device):
        return kernels_for("xla", device.platform, obstacle)

    def checked(build: Callable[..., _Kernel], check: Callable[..., None]) -> _Kernel:
        native: Implementation = "pallas-tpu" if device.platform == "tpu" else "pallas-gpu"
        reference = build("xla", device.platform)
        try:
            kernel = build(native, device.platform, f"{trial.verdict} {device.device_kind}")
            check(kernel, reference, workload, trial)
        except Exception as error:  # each compiler has error types of its own
            reason = f"{native} failed its check on {device.device_kind}: {str(error)[:300]}"
            if choice == "pallas":
                raise KernelError(reason) from error
            logger.warning(reason)
            return dataclasses.replace(reference, reason=reason)
        return kernel

    return Kernels(
        checked(matmul_kernel, check_matmul),
        checked(attention_kernel, check_attention),
        checked(delta_kernel, check_delta) if workload.delta_heads else None,
    )


def check_matmul(
    kernel: MatmulKernel, reference: MatmulKernel, workload: Workload, trial: Trial = COMPARISON
) -> None:
    """Each distinct matrix, with a few low tiles, which a GPU splits, and with many high ones."""

    def of_two_tiles(one: MatmulKernel, tiles: int) -> Callable[..., jax.Array]:
        def run(x: jax.Array, weight: Weight, groups: jax.Array, count: jax.Array) -> jax.Array:
            x, groups = pad_axis(x, 0, tiles), pad_axis(groups, 0, tiles)
            return one.run(x, weight, groups, count, x.dtype)[:2]

        return run

    groups, count = jnp.array([2, 0]), jnp.int32(2)
    for like in {repr(like): like for like in map(_small_stack, workload.weights)}.values():
        weight = random_weight(like)
        many = _FULL_STEP_OUTPUTS // like.out_features
        for tiles, rows in ((3, min(kernel.tile_heights)), (many, max(kernel.tile_heights))):
            x = random_normal((2, rows, like.in_features), workload.dtype)
            operands = x, weight, groups, count
            trial.run(of_two_tiles(kernel, tiles), of_two_tiles(reference, 2), operands)


def check_attention(
    kernel: AttentionKernel,
    reference: AttentionKernel,
    workload: Workload,
    trial: Trial = COMPARISON,
) -> None:
    """A decode step, long enough for a GPU to split, and a mixed one that is too short."""

    def scaled(one: AttentionKernel) -> Callable[..., jax.Array]:
        # Even odds would average a long context to nearly zero, which hides a lost part of it.
        scale = 2 * workload.head_size**-0.5
        return lambda queries, cache, layer, layout: one.run(queries, cache, layer, layout, scale)

    for chunks in ([(0, 1), (64, 65), (800, 801)], [(0, 70), (250, 330), (127, 128)]):
        operands = random_attention(
            chunks,
            heads=workload.heads,
            kv_heads=workload.kv_heads,
            head_size=round_up(workload.head_size, kernel.head_alignment),
            page_size=kernel.page_size,
            dtype=workload.dtype,
            has_fp8_cache=workload.has_fp8_cache,
        )
        trial.run(scaled(kernel), scaled(reference), operands)


def check_delta(
    kernel: DeltaKernel, reference: DeltaKernel, workload: Workload, trial: Trial = COMPARISON
) -> None:
    """Outputs and states, on a decode step, a mixed one and a prefill."""
    assert workload.delta_heads is not None
    key_heads, heads, *sizes = workload.delta_heads
    key_size, value_size = (round_up(size, kernel.head_alignment) for size in sizes)
    for lengths in ([1, 3, 1], [1, 90, 30], [121, 0, 0]):
        operands = random_delta(lengths, key_heads, heads, key_size, value_size)
        trial.run(kernel.run, reference.run, operands)


def _small_stack(weight: Weight) -> Weight:
    """Three abstract matrices like the weight's own, cut short if it is an output head."""
    outputs = min(weight.out_features, _CHECKED_OUTPUTS)
    return weight.format.describe((3, outputs, weight.in_features), weight.values.dtype)


def _require_close(actual: jax.Array, expected: jax.Array) -> None:
    tolerance = 1e-4 if expected.dtype == jnp.float32 else 2e-2
    got, wanted = np.asarray(actual, np.float32), np.asarray(expected, np.float32)
    error = np.abs(got - wanted).max() / np.abs(wanted).max()
    if not error <= tolerance:
        raise KernelError(f"its result is off by {error:.1e} of the largest value")


def _obstacle_to_pallas(device: Any) -> str | None:
    if device.platform == "tpu" or str(getattr(device, "compute_capability", "")) == "9.0":
        return _old_jax(_PALLAS_JAX)
    return f"the Pallas kernels need a TPU or a Hopper GPU, and this device is {device.device_kind}"


def _old_jax(needed: tuple[int, ...]) -> str | None:
    if jax.__version_info__ >= needed:
        return None
    return f"it needs jax {'.'.join(map(str, needed))} or later, and this is {jax.__version__}"
