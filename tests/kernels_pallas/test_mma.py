"""The GPU kernels with the figures of GPUs that have no wgmma. See `tests.backends.MMA_GPUS`."""

import jax.numpy as jnp
import numpy as np
import pytest

from callwright.kernels_pallas.registry import Operations
from tests.backends import MMA_GPUS
from tests.kernels_pallas import test_activations as activations
from tests.kernels_pallas import test_fused as fused
from tests.kernels_pallas import test_gated_delta as delta
from tests.kernels_pallas import test_grouped_matmul as matmul
from tests.kernels_pallas import test_paged_attention as attention
from tests.kernels_pallas.cases import slow

A100, RTX5090 = MMA_GPUS
on_an_a100 = pytest.mark.parametrize("kernels", [A100], indirect=True)


def cases(names, *values):
    return pytest.mark.parametrize(f"kernels,{names}", values, indirect=["kernels"])


@cases(
    "name,dtype",
    (A100, "fp8-blocks", "float32"),
    (A100, "q5_k", "float32"),
    (RTX5090, "int4-32-zero-points", "bfloat16"),
    *(slow(A100, name, "float32") for name in matmul.FORMATS if name not in ("fp8-blocks", "q5_k")),
    slow(RTX5090, "fp8", "float32"),
)
def test_a_matmul_that_is_split(kernels, name, dtype):
    matmul.check(kernels.grouped_matmul, matmul.FORMATS[name], dtype, (128, 512), [0, 9, 1], 8)


@cases("height", (A100, 128), slow(RTX5090, 64))
def test_the_highest_tile(kernels, height):
    kernel = kernels.grouped_matmul
    matmul.check(kernel, matmul.FORMATS["int8"], "bfloat16", (128, 256), [height - 1], height)


@cases("name", (A100, "int8"), (RTX5090, "fp8-blocks"))
def test_8_bit_activations(kernels, name):
    activations.test_rows_are_rounded_and_then_multiplied_exactly(kernels, name)


@cases(
    "head_size,dtype,has_fp8_cache",
    (RTX5090, 256, "bfloat16", False),
    (A100, 256, "bfloat16", True),
    slow(A100, 64, "bfloat16", False),
    slow(RTX5090, 256, "bfloat16", True),
    slow(RTX5090, 128, "float32", False),
    slow(A100, 256, "float32", False),
)
def test_attention(kernels, head_size, dtype, has_fp8_cache):
    chunks, sizes = [(30, 35), (540, 541)], (2, 1, head_size)
    attention.check(kernels.paged_attention, chunks, dtype, 1, *sizes, has_fp8_cache=has_fp8_cache)


@on_an_a100
def test_both_forms_of_the_delta_rule(kernels):
    rule = kernels.gated_delta
    delta.check(delta.compiled(rule), *delta.operands(rule, [1, 70, 20], [1, 70, 5], padding=3))


@on_an_a100
@pytest.mark.parametrize(
    "operation",
    [one if one in ("moe", "gated_attention") else slow(one) for one in Operations._fields],
)
def test_a_fused_decode_step(kernels, operation):
    fused.check(kernels, operation, fused.narrow("int4", has_fp8_cache=True), fused.FEW)


@pytest.mark.slow
@on_an_a100
@pytest.mark.parametrize("operation", ["moe", "delta_net"])
def test_a_fused_prefill_step(kernels, operation):
    fused.test_a_prefill(kernels, operation)


@on_an_a100
def test_a_result_is_in_the_registers_where_mma_wants_its_left_operand(kernels):
    """The one claim of `tensor_cores._mma` that the interpreter's substitute cannot check."""
    from jax.experimental.mosaic import gpu as mgpu

    def owners(layout, shape=(64, 64)):
        tiled = np.arange(64 * 64).reshape(shape)
        indices = np.ndindex(layout.tiling.tile_shape(shape))
        tiled = np.reshape(
            [tiled[layout.tiling.untile_indices(one)] for one in indices],
            layout.tiling.tile_shape(shape),
        )
        threads = [one for one in (*layout.warp_dims, *layout.lane_dims) if isinstance(one, int)]
        return np.moveaxis(tiled, threads, range(len(threads))).reshape(128, -1)

    layouts = mgpu.MMALayouts(jnp.bfloat16)
    assert layouts.acc == mgpu.WGMMA_LAYOUT
    np.testing.assert_array_equal(owners(layouts.lhs), owners(layouts.acc))
    assert (owners(layouts.lhs) != owners(mgpu.WGMMA_TRANSPOSED_LAYOUT)).any()
