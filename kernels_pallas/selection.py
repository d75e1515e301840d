"""Chooses each operation's kernel for the device at hand, checks it, and records why."""

import dataclasses
import logging
from typing import Any, Literal, get_args

import jax

from callwright.kernels_pallas.checks.compare import MATCHES_REFERENCE, Checker, check_kernel
from callwright.kernels_pallas.checks.workload import ActivationChoice, Workload
from callwright.kernels_pallas.common.kernel import Kernel
from callwright.kernels_pallas.errors import KernelError
from callwright.kernels_pallas.registry import (
    BACKENDS,
    OPERATIONS,
    REFERENCES,
    Kernels,
    backend_of,
    gpu_of,
    kernels_for,
    load_kernel,
)

KernelChoice = Literal["auto", "xla", "pallas", "pallas-mma", "interpret", "interpret-gpu"]

logger = logging.getLogger(__name__)


def select_kernels(
    choice: KernelChoice,
    workload: Workload,
    device: Any = None,
    checker: Checker = MATCHES_REFERENCE,
    *,
    quantize_activations: ActivationChoice = "auto",
) -> Kernels:
    """Under "auto", a kernel that fails its check falls back alone. Under "pallas" it raises."""
    device = device or jax.local_devices()[0]
    check_choice(choice, device)
    workload = dataclasses.replace(workload, quantize_activations=quantize_activations)
    platform, (backend, why) = device.platform, _backend_for(choice, device)
    plain, gpu = kernels_for("xla", platform), gpu_of(device)
    chosen: dict[str, Kernel] = {}

    def reference(name: str) -> Kernel | None:
        if hasattr(REFERENCES, name):
            return Kernel("xla", "", getattr(REFERENCES, name))
        return load_kernel(name, "xla", platform, workload)

    def choose(name: str) -> tuple[Kernel | None, str]:
        operation, kernel = OPERATIONS[name], load_kernel(name, backend, platform, workload, gpu)
        if kernel is None:
            return load_kernel(name, "xla", platform), f"{backend} has no kernel for it"
        if not BACKENDS[backend].hardware:
            return kernel, why
        if operation.needs and chosen[operation.needs].implementation != backend:
            return reference(name), f"it needs the Pallas {operation.needs}"
        try:
            candidate = Kernels.of(
                {"paged_attention": plain.paged_attention, **chosen, name: kernel}
            )
            check_kernel(name, candidate, plain, workload, checker)
        except Exception as error:  # each compiler has error types of its own
            reason = f"{backend} failed its check on {device.device_kind}: {str(error)[:300]}"
            if choice != "auto":
                raise KernelError(f"{name}: {reason}") from error
            logger.warning("Kernel %s falls back: %s", name, reason)
            return chosen[operation.fallback] if operation.fallback else reference(name), reason
        return kernel, f"{checker.verdict} {device.device_kind}"

    for name, operation in OPERATIONS.items():
        kernel, reason = choose(name) if operation.is_used(workload) else (None, "")
        if kernel:
            chosen[name] = dataclasses.replace(kernel, reason=reason)
    return Kernels.of(chosen)


def check_choice(choice: KernelChoice, device: Any) -> None:
    """Refuse a choice that cannot run here, whatever the model."""
    if choice not in get_args(KernelChoice):
        raise KernelError(f"kernels must be one of {get_args(KernelChoice)}, not {choice!r}")
    backend, why = _backend_for(choice, device)
    if backend == "xla" and choice not in ("auto", "xla"):
        raise KernelError(f"--kernels {choice} cannot run: {why}")


def _backend_for(choice: KernelChoice, device: Any) -> tuple[str, str]:
    """The back end that the choice means on this device, or else "xla"; and why."""
    if choice == "xla":
        return "xla", "asked for"
    name = choice if choice in BACKENDS else backend_of(device)
    if not name or (BACKENDS[name].hardware and not BACKENDS[name].runs_on(device)):
        names = [name] if name else ["pallas-tpu", "pallas-mma"]
        hardware = " or ".join(str(BACKENDS[one].hardware) for one in names)
        return "xla", f"the Pallas kernels need {hardware}, and this device is {device.device_kind}"
    if jax.__version_info__ < BACKENDS[name].min_jax:
        version = ".".join(map(str, BACKENDS[name].min_jax))
        return "xla", f"it needs jax {version} or later, and this is {jax.__version__}"
    return name, "" if BACKENDS[name].hardware else "asked for; slow, and meant for debugging"
