import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from callwright.kernels_pallas.checks.samples import random_normal, random_weight
from callwright.kernels_pallas.common.encodings import FP4_LEVELS
from callwright.kernels_pallas.common.tiling import tile_by_group
from callwright.kernels_pallas.common.weight import Weight, WeightFormat, dequantize
from callwright.kernels_pallas.registry import compiler_options, kernels_for
from tests.kernels_pallas.cases import combinations

FORMATS = {
    "float": WeightFormat(),
    "int8": WeightFormat("int8"),
    "int8-zero-points": WeightFormat("int8", (1, 128), True),
    "int4": WeightFormat("int4", (1, 128)),
    "int4-32-zero-points": WeightFormat("int4", (1, 32), True, jnp.bfloat16),
    "int4-64-zero-points": WeightFormat("int4", (1, 64), True),
    "fp8": WeightFormat("fp8"),
    "fp8-blocks": WeightFormat("fp8", (128, 128)),
    "q4_k": WeightFormat("uint4", (1, 32), False, "int8", True, True),
    "q5_k": WeightFormat("uint5", (1, 32), False, "int8", True, True),
    "q6_k": WeightFormat("int6", (1, 16), False, "int8", False, True),
    "q5_0-minima": WeightFormat("int5", (1, 32), has_minima=True),
    "nvfp4": WeightFormat("uint4", (1, 16), False, "bfloat16", False, True, FP4_LEVELS),
}
TOLERANCES = {"float32": 2e-5, "bfloat16": 1e-2}  # of the largest result


def numpy_matrices(weight):
    """What the docstring of Weight says that the bytes mean."""
    values = np.asarray(weight.values)
    if weight.encoding == "fp8":
        values = values.view(ml_dtypes.float8_e4m3fn)
    if weight.rows_per_byte == 2:
        rows, columns = np.arange(weight.out_features), np.arange(weight.in_features)

        def nibbles(part):
            stored = np.asarray(part).view(np.uint8)[:, rows // 128 * 64 + rows % 64].astype(int)
            return np.where(rows[:, None] % 128 < 64, stored % 16, stored // 16)

        values, bits = nibbles(values), int(weight.encoding[-1])
        if bits > 4:
            run = 32 * (bits - 4)
            high = nibbles(weight.high_bits)[..., columns // 128 * run + columns % run]
            values += 16 * (high // 2 ** (columns % 128 // run * (bits - 4)) % 2 ** (bits - 4))
        if weight.encoding.startswith("int"):
            values = np.where(values >= 2 ** (bits - 1), values - 2**bits, values)
        if weight.codebook:
            values = np.array(weight.codebook)[values]

    def spread(part, default, block=weight.block_shape):
        if part is None:
            return default
        return np.kron(np.asarray(part, np.float64).swapaxes(1, 2), np.ones(block))

    scales = spread(weight.scales, 1) * spread(weight.super_scales, 1, (1, 128))
    minima = spread(weight.minima, 0) * spread(weight.super_minima, 1, (1, 128))
    return (values.astype(np.float64) - spread(weight.zero_points, 0)) * scales - minima


def multiply(kernel, x, weight, experts, height):
    def run(x, weight, experts):
        tiling = tile_by_group(experts, len(weight.values), height)
        tiles = kernel.run(x[tiling.sources], weight, tiling.groups, tiling.count, jnp.float32)
        return tiling.untile(tiles)

    return np.asarray(jax.jit(run)(x, weight, jnp.asarray(experts)))


def check(kernel, weight_format, dtype, shape, sizes, height):
    experts = np.random.default_rng(0).permutation(np.repeat(range(len(sizes)), sizes))
    weight = random_weight(weight_format.describe((len(sizes), *shape), dtype))
    x = random_normal((len(experts) + 3, shape[1]), dtype)
    padded = np.append(experts, [len(sizes)] * 3)

    actual = multiply(kernel, x, weight, padded, height)[:-3]

    rows = np.asarray(x, np.float64)[:-3]
    expected = np.einsum("rk,rnk->rn", rows, numpy_matrices(weight)[experts])
    assert np.abs(actual - expected).max() < TOLERANCES[dtype] * np.abs(expected).max()


@combinations(4, kernels=["xla", "tpu", "gpu", "xla-batched"], name=FORMATS, dtype=TOLERANCES)
def test_every_format_with_empty_and_uneven_groups(kernels, name, dtype):
    kernel = kernels.grouped_matmul
    height = min(h for h in kernel.tile_rows if h > 1)
    check(kernel, FORMATS[name], dtype, (256, 256), [0, height + 1, 0, 1, height, 0], height)


@combinations(4, kernels=["xla-batched", "xla"], name=FORMATS)
def test_plain_jax_with_tiles_of_one_row(kernels, name):
    check(kernels.grouped_matmul, FORMATS[name], "float32", (256, 256), [0, 9, 2, 0], 1)


@combinations(
    1, name=["int8", "int4-32-zero-points", "q5_k"], shape=[(128, 2304), (1152, 128), (640, 2048)]
)
def test_matrices_of_several_blocks(kernels, name, shape):
    kernel = kernels.grouped_matmul
    check(kernel, FORMATS[name], "float32", shape, [0, 3], kernel.tile_rows[1])


@pytest.mark.parametrize(
    ("name", "height"), [("q2_k", 4), ("q4_k", 1), ("q5_k", 8), ("q6_k", 2), ("q4_k", 32)]
)
def test_k_quants_on_a_cpu(name, height):
    stored = FORMATS.get(name) or WeightFormat("uint4", (1, 16), False, "int8", True, True)
    kernel = kernels_for("xla", "cpu").grouped_matmul
    check(kernel, stored, "bfloat16", (384, 640), [height + 1, 0, 3], height)


def test_the_largest_k_quant_products_do_not_overflow_on_a_cpu():
    shapes = FORMATS["q6_k"].describe((1, 128, 256), jnp.bfloat16)
    fills = {"values": 0, "high_bits": 0b10101010 - 256, "scales": -128, "super_scales": 1}
    parts = {
        name: jnp.full(one.shape, fills[name], one.dtype) for name, one in shapes.parts.items()
    }
    kernel, x = kernels_for("xla", "cpu").grouped_matmul, jnp.ones((1, 256), jnp.bfloat16)
    result = multiply(kernel, x, FORMATS["q6_k"].weight(parts), [0], 1)
    np.testing.assert_allclose(result, 256 * -32 * -128, rtol=1e-3)


def test_highest_tile(kernels):
    kernel = kernels.grouped_matmul
    height = max(kernel.tile_rows)
    check(kernel, FORMATS["int8"], "bfloat16", (128, 128), [height + 5, 2], height)


def test_an_expert_that_nobody_chose_cannot_touch_the_result(kernels):
    kernel = kernels.grouped_matmul
    values = jnp.full((4, 128, 128), jnp.nan).at[2].set(1)
    result = multiply(kernel, jnp.ones((3, 128)), Weight(values), [2, 2, 4], kernel.tile_rows[0])
    np.testing.assert_array_equal(result, 128)


@pytest.mark.parametrize("name", FORMATS)
def test_dequantize_follows_the_documented_layout(name):
    weight = random_weight(FORMATS[name].describe((2, 256, 384), jnp.float32))
    np.testing.assert_allclose(dequantize(weight), numpy_matrices(weight), rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("height", [1, 16])
@pytest.mark.parametrize("name", ["float", "int8", "int4-32-zero-points", "fp8", "q6_k"])
def test_plain_jax_compiles_to_no_copy_of_the_experts(name, height):
    platform = jax.default_backend()
    weight = FORMATS[name].describe((4096, 1024, 1024), jnp.bfloat16)
    x = jax.ShapeDtypeStruct((24, height, 1024), jnp.bfloat16)
    run = jax.jit(
        kernels_for("xla", platform).grouped_matmul.run,
        static_argnums=4,
        compiler_options=compiler_options(platform),
    )
    compiled = run.lower(x, weight, jnp.zeros(24, int), jnp.int32(1), jnp.float32).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < weight.values.size / 10
