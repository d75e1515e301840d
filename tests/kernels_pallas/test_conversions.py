"""The conversions by integer arithmetic, against ml_dtypes."""

import jax
import ml_dtypes
import numpy as np

from callwright.kernels_pallas.common import conversions

FP8 = ml_dtypes.float8_e4m3fn
CODES = np.array([code for code in range(-128, 128) if code & 0x7F != 0x7F], np.int8)


def test_every_fp8_number_is_widened_exactly():
    actual = np.asarray(jax.jit(conversions.fp8_to_float)(CODES))
    np.testing.assert_array_equal(actual.view(np.int32), np.float32(CODES.view(FP8)).view(np.int32))


def test_every_bfloat16_number_and_its_neighbours_round_to_the_nearest_fp8():
    bits = (np.arange(1 << 16, dtype=np.int64)[:, None] << 16) + [-1, 0, 1]
    values = bits.astype(np.uint32).view(np.float32).ravel()
    values = values[~np.isnan(values)]
    expected = values.clip(-448, 448).astype(FP8).view(np.int8)
    np.testing.assert_array_equal(jax.jit(conversions.float_to_fp8)(values), expected)


def test_integers_are_widened_exactly():
    integers = np.arange(-300, 300, dtype=np.int32)
    np.testing.assert_array_equal(jax.jit(conversions.integers_to_float)(integers), integers)
