"""The implementations that the kernel and model tests run: interpreted, or on an accelerator."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax._src import callback

from callwright.kernels_pallas import registry
from callwright.kernels_pallas.common.gpu import H100, Gpu
from callwright.kernels_pallas.registry import Kernels, kernels_for, with_options
from callwright.serve.planning.targets import CHIPS
from tests.conftest import unavailable

BACKENDS = ("xla", "xla-batched", "tpu", "gpu")
MMA_GPUS = ("a100", "rtx5090")
"""The GPU kernels on `mma`: with neither TMA nor fp8, and with both but with the least SMEM."""


def kernels_under_test(backend, config, *, strict=False):
    """`strict` takes the slow interpreters, which catch reads out of bounds and races."""
    platform = jax.default_backend()
    if config.getoption("--accelerator"):
        assert platform != "cpu", "--accelerator was given, but JAX found no TPU or GPU"
        if backend == "xla-batched":
            return kernels_for("xla", platform)
        return _on_the_accelerator(backend, jax.devices()[0])

    if backend.startswith("xla"):
        return kernels_for("xla", "gpu" if backend == "xla-batched" else "cpu")
    if jax.__version_info__ < (0, 11, 2):
        unavailable(f"jax {jax.__version__} is too old for the {backend} interpreter")
    _pass_numpy_to_callbacks()
    if backend != "tpu" and jax.__version_info__ < (0, 12, 1):
        _fill_the_old_interpreters_gaps()
    gpu = H100
    if backend in MMA_GPUS:
        _substitute_missing_instructions()
        figures = CHIPS[backend].gpu
        gpu = Gpu(figures.capability, figures.multiprocessors, figures.shared_kib << 10)
    kernels = kernels_for("interpret" if backend == "tpu" else "interpret-gpu", "cpu", gpu)
    if not strict:
        return kernels

    from jax.experimental.pallas import mosaic_gpu, tpu

    params = tpu.InterpretParams if backend == "tpu" else mosaic_gpu.InterpretGPUParams
    strictly = functools.partial(with_options, interpret=params(detect_races=True))
    basic = kernels.grouped_matmul, kernels.paged_attention, kernels.gated_delta
    return Kernels(*map(strictly, basic), fused={k: strictly(v) for k, v in kernels.fused.items()})


def _on_the_accelerator(backend, device):
    """The first of `MMA_GPUS` stands for the kernels on `mma`, with this GPU's own figures."""
    name = {"tpu": "pallas-tpu", "gpu": "pallas-gpu", MMA_GPUS[0]: "pallas-mma"}.get(backend)
    if not name or not registry.BACKENDS[name].runs_on(device):
        pytest.skip(f"{backend} does not run on this {device.device_kind}")
    return kernels_for(name, device.platform, registry.gpu_of(device))


@functools.cache
def _substitute_missing_instructions():
    """The interpreter has no `mma`, so that is a dot product here.

    It has no `cp.async` either. It takes such a copy for one by TMA, which needs a fence.
    """
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from callwright.kernels_pallas.common import mosaic, tensor_cores

    def mma(total, left, right, **_):
        wide = total.dtype
        return total + jnp.dot(left.astype(wide), right.astype(wide), precision="highest")

    plgpu.mma = tensor_cores._mma = mma
    mosaic.commit_smem = lambda gpu: plgpu.commit_smem()


@functools.cache
def _pass_numpy_to_callbacks():
    """Make the interpreters five times as quick, with the same results.

    They simulate each memory access in an `io_callback`. JAX puts every argument of one on a
    device, only for the interpreter to read it back, and that is most of the time.
    """
    from jax._src.pallas.mosaic_gpu.interpret import shared_memory

    def call(*arguments, callback, **_):
        return callback(*map(np.array, arguments))

    def to_int(x, original=shared_memory._to_int):
        return int(x) if isinstance(x, np.ndarray) else original(x)

    callback.io_callback_impl, shared_memory._to_int = call, to_int


@functools.cache
def _fill_the_old_interpreters_gaps():
    """The GPU interpreter of jax 0.11.2 lacks two forms of wgmma that its compiler has.

    It takes no left operand from registers, and no accumulator that starts from a value.
    """
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from callwright.kernels_pallas.common import mosaic, tensor_cores

    def wgmma(total_ref, left, right, original=plgpu.wgmma):
        def through_smem(buffer):
            buffer[...] = left
            plgpu.commit_smem()
            original(total_ref, buffer, right)

        if isinstance(left, jax.Array):
            pl.run_scoped(through_smem, *mosaic.term_buffers(*left.shape, 1))
        else:
            original(total_ref, left, right)

    plgpu.wgmma = wgmma
    tensor_cores._wgmma_add = lambda total, *terms: total + tensor_cores.matmul(H100, *terms)
