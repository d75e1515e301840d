import jax.numpy as jnp
import numpy as np
import pytest

from callwright.kernels_pallas.common.weight import dequantize
from callwright.model.checkpoint.quantize import quantize
from callwright.model.config import Precision

ERRORS = {"int8": 0.008, "fp8": 0.03, "int4": 0.08}  # root mean square, for normal weights


def round_trip(matrix, name):
    weight = quantize(jnp.asarray(matrix), Precision.named("float32", name).mlp_format, jnp.float32)
    return np.asarray(dequantize(weight))


@pytest.mark.parametrize("name", ERRORS)
def test_each_row_keeps_its_own_scale(name):
    sizes = np.logspace(-6, 3, 256)[:, None]
    matrix = (np.random.default_rng(0).standard_normal((256, 384)) * sizes).astype(np.float32)
    errors = (round_trip(matrix, name) - matrix) / sizes
    assert np.sqrt(np.square(errors).mean()) < ERRORS[name]


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("value", [0.0, 0.25, -3.0])
def test_constant_blocks_survive(name, value):
    matrix = np.full((128, 128), value, np.float32)
    np.testing.assert_allclose(round_trip(matrix, name), matrix, rtol=0.01)
