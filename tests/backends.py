"""The implementations that the kernel and model tests run: interpreted, or on an accelerator."""

import functools

import jax
import numpy as np
import pytest
from jax._src import callback

from callwright.kernels_pallas.registry import Kernels, kernels_for, with_options
from tests.conftest import unavailable

BACKENDS = ("xla", "xla-batched", "tpu", "gpu")


def kernels_under_test(backend, config, *, strict=False):
    """`strict` takes the slow interpreters, which catch reads out of bounds and races."""
    platform = jax.default_backend()
    if config.getoption("--accelerator"):
        assert platform != "cpu", "--accelerator was given, but JAX found no TPU or GPU"
        if backend == "xla-batched":
            return kernels_for("xla", platform)
        if backend != platform:
            pytest.skip(f"{backend} does not run on this {platform}")
        if platform == "gpu" and jax.devices()[0].compute_capability != "9.0":
            pytest.skip("the Pallas kernels need a Hopper GPU")
        return kernels_for(f"pallas-{platform}", platform)

    if backend.startswith("xla"):
        return kernels_for("xla", "gpu" if backend == "xla-batched" else "cpu")
    if jax.__version_info__ < (0, 11, 2):
        unavailable(f"jax {jax.__version__} is too old for the {backend} interpreter")
    _pass_numpy_to_callbacks()
    if backend == "gpu" and jax.__version_info__ < (0, 12, 1):
        _fill_the_old_interpreters_gaps()
    kernels = kernels_for("interpret" if backend == "tpu" else "interpret-gpu", "cpu")
    if not strict:
        return kernels

    from jax.experimental.pallas import mosaic_gpu, tpu

    params = tpu.InterpretParams if backend == "tpu" else mosaic_gpu.InterpretGPUParams
    strictly = functools.partial(with_options, interpret=params(detect_races=True))
    basic = kernels.grouped_matmul, kernels.paged_attention, kernels.gated_delta
    return Kernels(*map(strictly, basic), fused={k: strictly(v) for k, v in kernels.fused.items()})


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

    from callwright.kernels_pallas.common import hopper

    def wgmma(total_ref, left, right, original=plgpu.wgmma):
        def through_smem(buffer):
            buffer[...] = left
            plgpu.commit_smem()
            original(total_ref, buffer, right)

        if isinstance(left, jax.Array):
            pl.run_scoped(through_smem, *hopper.term_buffers(*left.shape, 1))
        else:
            original(total_ref, left, right)

    plgpu.wgmma = wgmma
    hopper.matmul_add = lambda total, left, right: total + hopper.matmul(left, right)
