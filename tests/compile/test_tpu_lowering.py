"""Pallas's own half of compiling for a TPU, which needs no libtpu.

It refuses misaligned blocks and operations that Mosaic lacks. It cannot see memory overflow.
"""

import jax
import pytest
from jax.sharding import AbstractDevice, AbstractMesh

from benchmarks.kernels import programs
from benchmarks.kernels.shapes import FORMATS, QWEN36_35B
from callwright.kernels_pallas.registry import kernels_for
from callwright.model.checkpoint.formats.gguf.block_types import BLOCK_TYPES
from callwright.serve.planning.targets import target_named
from tests.compile.deployments import HYBRID, described, draft_step, forward_step

KERNELS = kernels_for("pallas-tpu", "tpu")
V6E = AbstractMesh((), (), abstract_device=AbstractDevice("TPU v6 lite", 1, "tpu"))


def lowered(jitted, operands):
    with jax.sharding.use_abstract_mesh(V6E):
        return jitted.trace(*operands).lower(lowering_platforms=("tpu",)).as_text()


@pytest.mark.parametrize("tokens", [1, 2048])
def test_each_kernel(tokens):
    by_label = dict(programs.programs_of(KERNELS, QWEN36_35B, tokens))
    assert len(by_label) == len(FORMATS) + 3
    for label, (function, operands) in by_label.items():
        assert "tpu_custom_call" in lowered(jax.jit(function), operands), label


@pytest.mark.parametrize(
    ("step", "tokens", "kernels"),
    [
        (forward_step, 2048, ["grouped_matmul", "paged_attention", "gated_delta"]),
        (draft_step, 1, ["grouped_matmul", "paged_attention"]),
    ],
    ids=["forward", "draft"],
)
def test_a_whole_step(config, step, tokens, kernels):
    deployment = described(config(HYBRID), target_named("v6e-1"), quantize="int4", speculate="mtp")
    mesh = deployment[0].partition.mesh(jax.devices())
    text = lowered(*step(*deployment, mesh, tokens))
    for name in kernels:
        assert f'kernel_name = "{name}"' in text


@pytest.mark.parametrize("name", ["Q4_K", "Q5_K", "Q6_K", "IQ4_XS", "NVFP4"])
def test_the_matmul_on_each_kind_of_gguf_block(name):
    for matrix in QWEN36_35B.matrices:
        function, operands = programs.matmul(KERNELS, 1, matrix, BLOCK_TYPES[name].format)
        assert "tpu_custom_call" in lowered(jax.jit(function), operands)
