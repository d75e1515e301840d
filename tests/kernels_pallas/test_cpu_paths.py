"""The forms that plain JAX takes on a CPU when a tile has few rows."""

import jax.numpy as jnp
import numpy as np
import pytest

from callwright.kernels_pallas.checks.samples import random_normal, random_weight
from callwright.kernels_pallas.common.weight import Weight
from callwright.kernels_pallas.grouped_matmul import integer
from callwright.kernels_pallas.registry import kernels_for
from tests.kernels_pallas.cases import combinations
from tests.kernels_pallas.test_grouped_matmul import FORMATS, check, multiply, numpy_matrices

KERNEL = kernels_for("xla", "cpu").grouped_matmul


@combinations(2, kernels=["xla"], name=["int4-32-zero-points", "fp8-blocks", "float"], rows=[8, 16])
def test_the_last_height_that_goes_row_by_row_and_the_first_that_does_not(kernels, name, rows):
    check(kernels.grouped_matmul, FORMATS[name], "float32", (640, 2048), [0, 9, 2], rows)


def test_integers_lose_less_than_bfloat16_even_beside_an_outlier():
    weight = random_weight(FORMATS["int8"].describe((2, 128, 1024), jnp.bfloat16))
    x = random_normal((40, 1024), jnp.bfloat16).at[1, 7].set(3000).at[2].set(0).at[3].mul(1e-20)
    assert integer.suits(weight, x.dtype)
    experts = np.arange(40) % 2
    expected = np.einsum("rk,rnk->rn", np.asarray(x, np.float64), numpy_matrices(weight)[experts])
    results = [multiply(KERNEL, x, weight, experts, height) for height in (1, 2, 32)]
    assert (np.abs(results[0] - expected).max(1) <= 2**-9 * np.abs(expected).max(1)).all()
    for other in results[1:]:
        np.testing.assert_allclose(other, results[0], rtol=1e-6)


@pytest.mark.parametrize("size", [128, 32768])
def test_the_largest_sum_does_not_overflow_and_nan_is_kept(size):
    weight = Weight(
        jnp.full((1, 128, size), -128, jnp.int8), jnp.ones((1, 1, 128)), None, "int8", (1, size)
    )
    x = jnp.ones((3, size), jnp.bfloat16).at[1, 0].set(jnp.nan).at[2, 0].set(jnp.inf)
    result = multiply(KERNEL, x, weight, [0, 0, 0], 4)
    np.testing.assert_allclose(result[0], -128 * size, rtol=2**-9)
    assert not np.isfinite(result[1:]).any()
