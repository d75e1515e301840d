"""8-bit activations, against NumPy's rounding and product."""

import dataclasses

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest

from callwright.kernels_pallas.checks import compare
from callwright.kernels_pallas.checks.samples import random_normal, random_weight
from callwright.kernels_pallas.checks.workload import Workload
from callwright.kernels_pallas.grouped_matmul import integer
from callwright.kernels_pallas.registry import kernels_for, with_options
from callwright.kernels_pallas.selection import select_kernels
from tests.kernels_pallas.test_grouped_matmul import FORMATS, numpy_matrices


def workload_of(*names, dtype=jnp.bfloat16):
    return Workload(
        [FORMATS[name].describe((2, 128, 256), dtype) for name in names], 2, 1, 64, dtype
    )


def rounded(x, encoding):
    blocks = np.float32(x).reshape(len(x), -1, 128)
    largest, peaks = 127 if encoding == "int8" else 448, np.abs(blocks).max(-1, keepdims=True)
    levels = blocks * (np.float32(largest) / peaks)
    levels = levels.round() if encoding == "int8" else levels.astype(ml_dtypes.float8_e4m3fn)
    return (np.float64(levels) * peaks / largest).reshape(x.shape)


@pytest.mark.parametrize(
    ("kernels", "name"),
    [("xla", "fp8"), ("tpu", "int8"), ("gpu", "int8"), ("gpu", "fp8-blocks")],
    indirect=["kernels"],
)
def test_rows_are_rounded_and_then_multiplied_exactly(kernels, name):
    weight = random_weight(workload_of(name).weights[0])
    x = random_normal((16, 256), jnp.bfloat16).at[:, 3].multiply(30)
    run = with_options(kernels.grouped_matmul, quantize_x=True).run
    actual = jax.jit(run, static_argnums=4)(
        x[None], weight, jnp.array([1]), jnp.int32(1), jnp.float32
    )
    expected = rounded(x, weight.encoding) @ numpy_matrices(weight)[1].T
    unrounded = np.float64(x) @ numpy_matrices(weight)[1].T
    # An H100 keeps about 14 bits in an fp8 sum.
    assert np.abs(actual[0] - expected).max() < 0.1 * np.abs(unrounded - expected).max()


def test_a_cpus_two_terms_lose_less_than_bfloat16_even_beside_an_outlier():
    weight = random_weight(workload_of("int8").weights[0])
    x = random_normal((16, 256), jnp.bfloat16).at[:, 3].multiply(30).at[1].set(0)
    run = jax.jit(integer.prefill_matmul, static_argnums=4)
    (actual,) = np.asarray(run(x[None], weight, jnp.array([1]), jnp.int32(1), jnp.float32))
    expected = np.float64(x) @ numpy_matrices(weight)[1].T
    assert (np.abs(actual - expected).max(1) <= 2**-9 * np.abs(expected).max(1)).all()


@pytest.mark.parametrize("kernels", ["gpu"], indirect=True)
def test_the_gpu_gathers_and_gates_rows_as_it_rounds_them(kernels, monkeypatch):
    monkeypatch.setattr(compare, "_FULL_STEP_OUTPUTS", 256)
    workload = workload_of("fp8")
    prefill = with_options(kernels.grouped_matmul, quantize_x=True)
    chosen = dataclasses.replace(
        kernels, prefill_matmul=dataclasses.replace(prefill, tile_rows=(8,))
    )
    compare.check_kernel("prefill_matmul", chosen, kernels_for("xla", "gpu"), workload)


@pytest.mark.parametrize(
    ("choice", "workload", "is_on"),
    [
        ("auto", workload_of("int8"), True),
        ("off", workload_of("int8"), False),
        ("auto", workload_of("int8", "fp8"), False),
        ("on", workload_of("int8", "fp8"), True),
        ("on", workload_of("int4", "float"), False),
        ("on", workload_of("int8", dtype=jnp.float32), False),
    ],
)
def test_the_switch_on_a_cpu(choice, workload, is_on):
    kernels = select_kernels("xla", workload, jax.devices("cpu")[0], quantize_activations=choice)
    assert ("prefill_matmul" in kernels.report()) == is_on
