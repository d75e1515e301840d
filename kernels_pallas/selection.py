"""Chooses each operation's implementation for the device at hand, and says why."""

import dataclasses
import functools
import logging
from collections.abc import Callable
from typing import Any, Literal, TypeVar, get_args

import jax

from callwright.kernels_pallas.checks import compare
from callwright.kernels_pallas.checks.compare import COMPARISON, Trial
from callwright.kernels_pallas.checks.workload import Workload
from callwright.kernels_pallas.common.kernel import Implementation, Kernel
from callwright.kernels_pallas.errors import KernelError
from callwright.kernels_pallas.grouped_matmul import MatmulKernel, activations, integer
from callwright.kernels_pallas.registry import (
    REFERENCES,
    Kernels,
    Operations,
    attention_kernel,
    delta_kernel,
    fused_kernel,
    has_fused_kernels,
    kernels_for,
    matmul_kernel,
    with_options,
)

KernelChoice = Literal["auto", "xla", "pallas", "interpret", "interpret-gpu"]
ActivationChoice = Literal["auto", "on", "off"]
_Kernel = TypeVar("_Kernel", bound=Kernel)

_PALLAS_JAX = (0, 11, 2)
_GPU_INTERPRETER_JAX = (0, 12, 1)  # earlier ones cannot take a wgmma operand from registers
_NEEDS = {"gated_attention": "paged_attention", "delta_net": "gated_delta"}
"""These fused kernels share a cache layout with those."""

logger = logging.getLogger(__name__)


def select_kernels(
    choice: KernelChoice,
    workload: Workload,
    device: Any = None,
    trial: Trial = COMPARISON,
    *,
    quantize_activations: ActivationChoice = "auto",
) -> Kernels:
    device = device or jax.local_devices()[0]
    check_choice(choice, device)
    obstacle = "asked for" if choice == "xla" else _obstacle_to_pallas(device)
    selector = None
    if choice in ("interpret", "interpret-gpu"):
        kernels = kernels_for(choice, device.platform, "asked for; slow, and meant for debugging")
    elif obstacle:
        kernels = kernels_for("xla", device.platform, obstacle)
    else:
        selector = _Selector(workload, device, trial, may_fall_back=choice == "auto")
        kernels = selector.kernels()

    matmul, used = kernels.grouped_matmul, _operations_used(workload)
    if prefill := _prefill_matmul(matmul, workload, device.platform, quantize_activations):
        if selector and matmul.implementation != "xla":
            prefill = selector.prefill_matmul(prefill, matmul)
        kernels = dataclasses.replace(kernels, prefill_matmul=prefill)
    return dataclasses.replace(
        kernels,
        gated_delta=kernels.gated_delta if workload.delta_heads else None,
        fused={name: kernel for name, kernel in kernels.fused.items() if name in used},
    )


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


class _Selector:
    """Takes each Pallas kernel that passes its trial. Each that fails falls back by itself."""

    def __init__(self, workload: Workload, device: Any, trial: Trial, may_fall_back: bool) -> None:
        self._workload, self._device, self._trial = workload, device, trial
        self._may_fall_back, self._plain = may_fall_back, kernels_for("xla", device.platform)
        self._native: Implementation = "pallas-tpu" if device.platform == "tpu" else "pallas-gpu"
        self._verdict = f"{trial.verdict} {device.device_kind}"

    def kernels(self) -> Kernels:
        has_delta = self._workload.delta_heads is not None
        kernels = Kernels(
            self._basic("grouped_matmul", matmul_kernel, compare.check_matmul),
            self._basic("paged_attention", attention_kernel, compare.check_attention),
            self._basic("gated_delta", delta_kernel, compare.check_delta) if has_delta else None,
        )
        names = _operations_used(self._workload) if has_fused_kernels(self._native) else ()
        return dataclasses.replace(kernels, fused={one: self._fused(one, kernels) for one in names})

    def prefill_matmul(self, kernel: _Kernel, unquantized: _Kernel) -> _Kernel:
        reference = with_options(self._plain.grouped_matmul, quantize_x=True)
        given: Any = kernel, reference, self._workload, self._trial
        check = functools.partial(compare.check_prefill_matmul, *given)
        return self._checked("prefill_matmul", kernel, check, unquantized)

    def _basic(self, name: str, build: Callable[..., _Kernel], check: Any) -> _Kernel:
        kernel, reference = build(self._native, self._device.platform), getattr(self._plain, name)
        run_check = functools.partial(check, kernel, reference, self._workload, self._trial)
        return self._checked(name, kernel, run_check, reference)

    def _fused(self, name: str, basic: Kernels) -> Kernel:
        unfused = Kernel("xla", "", getattr(REFERENCES, name))
        if name in _NEEDS and getattr(basic, _NEEDS[name]).implementation != self._native:
            return dataclasses.replace(unfused, reason=f"it needs the Pallas {_NEEDS[name]}")
        kernel = fused_kernel(name, self._native)
        given = dataclasses.replace(basic, fused={name: kernel}), self._plain, self._workload
        check = functools.partial(compare.check_fused, name, *given, self._trial)
        return self._checked(name, kernel, check, unfused)

    def _checked(
        self, name: str, kernel: _Kernel, check: Callable[[], None], fallback: _Kernel
    ) -> _Kernel:
        try:
            check()
        except Exception as error:  # each compiler has error types of its own
            kind = self._device.device_kind
            reason = f"{self._native} failed its check on {kind}: {str(error)[:300]}"
            if not self._may_fall_back:
                raise KernelError(f"{name}: {reason}") from error
            logger.warning("Kernel %s falls back: %s", name, reason)
            return dataclasses.replace(fallback, reason=reason)
        return dataclasses.replace(kernel, reason=self._verdict)


def _prefill_matmul(
    matmul: MatmulKernel, workload: Workload, platform: str, choice: ActivationChoice
) -> MatmulKernel | None:
    """Unchecked. By default there is one only where 8 bits are quicker, and not just emulated."""
    weights, dtype, is_plain = workload.weights, workload.dtype, matmul.implementation == "xla"
    prefill: MatmulKernel = with_options(matmul, quantize_x=True)
    if (
        choice != "off"
        and is_plain
        and platform == "cpu"
        and all(integer.suits(one, dtype) for one in weights)
    ):
        return MatmulKernel("xla", matmul.reason, integer.prefill_matmul, integer.PREFILL_TILE_ROWS)
    platform = "tpu" if matmul.implementation == "interpret" else platform
    is_wanted = choice == "on" or (choice == "auto" and not is_plain)
    return (
        prefill
        if is_wanted and any(activations.suits(w, dtype, platform) for w in weights)
        else None
    )


def _operations_used(workload: Workload) -> list[str]:
    if (layers := workload.layers) is None:
        return []
    uses = layers.norms, layers.projections, layers.mlps, layers.turned_size, workload.delta_heads
    return [name for name, use in zip(Operations._fields, uses, strict=True) if use]


def _obstacle_to_pallas(device: Any) -> str | None:
    if device.platform == "tpu" or str(getattr(device, "compute_capability", "")) == "9.0":
        return _old_jax(_PALLAS_JAX)
    return f"the Pallas kernels need a TPU or a Hopper GPU, and this device is {device.device_kind}"


def _old_jax(needed: tuple[int, ...]) -> str | None:
    if jax.__version_info__ >= needed:
        return None
    return f"it needs jax {'.'.join(map(str, needed))} or later, and this is {jax.__version__}"
