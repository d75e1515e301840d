"""The Hopper kernels that come nearest to a thread's 255 registers."""

import jax.numpy as jnp
import pytest

from benchmarks.kernels import programs
from benchmarks.kernels.shapes import FORMATS, QWEN36_35B
from benchmarks.kernels.spills import usages_of
from callwright.kernels_pallas.paged_attention import FP8_BITS

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("target", ["h100"], indirect=True)]

# No other test has steps of these sizes. A kernel that is compiled already gives no report.
DECODE, PREFILL = 2, 4096
HEADS = QWEN36_35B.heads


@pytest.mark.parametrize(
    ("build", "arguments"),
    [
        (programs.matmul, (PREFILL, QWEN36_35B.matrices[0], FORMATS["fp8"])),
        (programs.matmul, (PREFILL, QWEN36_35B.matrices[0], FORMATS["int4"])),
        (programs.attention, (DECODE, HEADS, jnp.bfloat16, jnp.bfloat16)),
        (programs.attention, (PREFILL, HEADS, jnp.bfloat16, FP8_BITS)),
    ],
    ids=["fp8 matmul", "int4 matmul", "split attention", "8-bit cache"],
)
def test_nothing_is_spilled(target, build, arguments):
    usages = usages_of(target.device, build(target.kernels, *arguments))
    assert {usage.spilled_bytes for usage in usages} == {0}


def test_the_chunked_delta_rule_spills_what_the_manual_says(target):
    program = programs.delta_rule(target.kernels, PREFILL, QWEN36_35B.delta_heads)
    assert max(usages_of(target.device, program)).spilled_bytes == 72
