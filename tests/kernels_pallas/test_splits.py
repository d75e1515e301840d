"""How the GPU kernels spread a decode step over the whole GPU: split-K and flash decoding."""

import dataclasses
import importlib

import jax
import jax.numpy as jnp
import pytest

from callwright.kernels_pallas.checks import compare
from callwright.kernels_pallas.checks.workload import Workload
from callwright.kernels_pallas.errors import KernelError
from callwright.kernels_pallas.registry import kernels_for
from tests.kernels_pallas import test_grouped_matmul as matmul
from tests.kernels_pallas import test_paged_attention as attention
from tests.kernels_pallas.cases import slow

pytestmark = pytest.mark.parametrize("kernels", ["gpu"], indirect=True)

PLAIN = kernels_for("xla", "gpu")
WORKLOAD = Workload(
    [matmul.FORMATS["int8"].describe((2, 1024, 2048), jnp.bfloat16)], 2, 1, 64, jnp.bfloat16
)


def gpu_module(operation):
    return importlib.import_module(f"callwright.kernels_pallas.{operation}.gpu")


@pytest.fixture
def splits(kernels, monkeypatch):
    """The number of splits in each kernel that is traced."""
    counts = []
    for module in map(gpu_module, ("grouped_matmul", "paged_attention")):

        def counted(*sizes, count=module.split_count):
            counts.append(count(*sizes))
            return counts[-1]

        monkeypatch.setattr(module, "split_count", counted)
    return counts


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        slow("float", "float32"),
        slow("int8", "bfloat16"),
        ("int4-32-zero-points", "float32"),
        ("fp8-blocks", "float32"),
    ],
)
def test_a_split_matmul(kernels, splits, name, dtype):
    matmul.check(kernels.grouped_matmul, matmul.FORMATS[name], dtype, (128, 768), [0, 2, 1], 8)
    assert splits == [3]


def test_a_scale_block_that_straddles_two_splits(kernels, splits):
    straddling = dataclasses.replace(matmul.FORMATS["int8"], block_shape=(1, 384))
    matmul.check(kernels.grouped_matmul, straddling, "float32", (128, 768), [1], 8)
    assert splits == [3]


@pytest.mark.parametrize(
    ("chunks", "dtype", "options"),
    [
        ([(0, 1), (64, 65), (767, 768)], "bfloat16", {}),
        slow([(3, 4), (710, 711)], "bfloat16", {"has_fp8_cache": True, "head_size": 256}),
        ([(62, 66), (702, 707)], "float32", {}),
        slow([(62, 66), (702, 707)], "bfloat16", {"heads": 4, "kv_heads": 2}),
    ],
    ids=["empty splits", "8-bit cache", "rows that see none of a split", "several heads"],
)
def test_split_attention(kernels, splits, chunks, dtype, options):
    options = {"heads": 2, "kv_heads": 1, "scale": 0.3} | options
    attention.check(kernels.paged_attention, chunks, dtype, 0, **options)
    assert splits == [3]


def test_the_start_up_check_takes_both_paths(kernels, splits):
    trace = compare.Checker("", lambda kernel, _, operands: jax.eval_shape(kernel, *operands))
    compare.check_kernel("grouped_matmul", kernels, PLAIN, WORKLOAD, trace)
    compare.check_kernel("paged_attention", kernels, PLAIN, WORKLOAD, trace)
    assert splits == [8, 1, 3, 1]


@pytest.mark.slow
def test_the_start_up_check_notices_a_lost_page(kernels, monkeypatch):
    operands = "paged_attention", kernels, PLAIN, WORKLOAD
    compare.check_kernel(*operands)

    module = gpu_module("paged_attention")

    def faulty(length, page_size, split, splits, first_page=module._first_page):
        is_lost = (split == 0) & (length > 10 * page_size)  # only a long context loses one
        return first_page(length, page_size, split, splits) + is_lost.astype(jnp.int32)

    monkeypatch.setattr(module, "_first_page", faulty)
    with pytest.raises(KernelError, match="off by"):
        compare.check_kernel(*operands)
