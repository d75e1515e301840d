"""Makes sure that the server runs on the device that was meant, and names it."""

import importlib.metadata
import logging
import os
import re
from logging.handlers import BufferingHandler
from pathlib import Path

import jax

from callwright.serve.startup_errors import StartupError

logger = logging.getLogger(__name__)

_GPU_PLUGIN = re.compile(r"cuda|rocm")
_CUDA_FIX = (
    "The [cuda] extra needs an NVIDIA driver of 580 or later, and [cuda12] one of 525 or later; "
    "nvidia-smi shows yours. A container needs --gpus"
)
_ROCM_FIX = "Check that rocminfo lists the GPU, and that JAX's plugin is built for that ROCm"
_NVIDIA_DRIVER = Path("/dev/nvidiactl")


def start_devices() -> None:
    """When a GPU's plugin fails, JAX only logs that, and goes on with the CPU."""
    plugins = [
        one.name
        for one in importlib.metadata.entry_points(group="jax_plugins")
        if _GPU_PLUGIN.search(one.name)
    ]
    fix = _ROCM_FIX if plugins and all("rocm" in name for name in plugins) else _CUDA_FIX
    log, said = logging.getLogger("jax._src.xla_bridge"), BufferingHandler(100)
    said.setLevel(logging.WARNING)
    log.addHandler(said)
    log.propagate = False  # its tracebacks would bury the message
    try:
        platform = jax.default_backend()
    except AssertionError:  # JAX_PLATFORMS names only cuda, which JAX skips if it sees no GPU
        platform = None
    except RuntimeError as error:
        advice = f" {fix}." * bool(plugins)
        raise StartupError(f"JAX cannot start its device: {error}{advice}") from error
    finally:
        log.removeHandler(said)
        log.propagate = True
    asked = (jax.config.jax_platforms or os.environ.get("JAX_PLATFORM_NAME", "")).split(",")[0]
    are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if platform and (platform != "cpu" or asked == "cpu" or are_gpus_hidden):
        return
    if plugins or asked:
        causes = [str(one.exc_info[1]) if one.exc_info else one.getMessage() for one in said.buffer]
        source = f"JAX's plugin {plugins[0]} is installed" if plugins else f"JAX is set to {asked}"
        raise StartupError(
            f"{source}, but gives no GPU: {[*causes, 'it finds no device'][0].rstrip('.')}. {fix}. "
            "To serve on the CPU, set JAX_PLATFORMS=cpu"
        )
    if _NVIDIA_DRIVER.exists():
        logger.warning("Serving on the CPU. To use this machine's GPU, install the [cuda] extra")


def name_of_devices(count: int) -> str:
    device = jax.local_devices()[0]
    runtime = "ROCm" if "rocm" in device.client.platform_version.lower() else ""
    kind = "CPU" if device.platform == "cpu" else device.device_kind
    return f"{count} x " * (count > 1) + str(kind) + f" ({runtime})" * bool(runtime)
