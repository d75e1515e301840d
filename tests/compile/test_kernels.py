"""Each kernel, at every shape in the published Qwen configs."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import pytest

from benchmarks.kernels import programs
from benchmarks.kernels.programs import integers
from benchmarks.kernels.shapes import QWEN36_35B
from callwright.kernels_pallas.common.encodings import FP4_LEVELS as FP4
from callwright.kernels_pallas.common.weight import WeightFormat, round_up
from callwright.kernels_pallas.registry import with_options
from callwright.model.config import Precision

FORMATS = {
    "float32": (WeightFormat(), jnp.float32),
    "bfloat16": (WeightFormat(), jnp.bfloat16),
    "int8": (Precision.named("bfloat16", "int8").mlp_format, jnp.bfloat16),
    "int4": (Precision.named("bfloat16", "int4").mlp_format, jnp.bfloat16),
    "fp8 blocks": (WeightFormat("fp8", (128, 128)), jnp.bfloat16),
}
RARER_FORMATS = {
    "Q4_K": (WeightFormat("uint4", (1, 32), False, "int8", True, True), jnp.bfloat16),
    "Q5_K": (WeightFormat("uint5", (1, 32), False, "int8", True, True), jnp.bfloat16),
    "Q6_K": (WeightFormat("int6", (1, 16), False, "int8", False, True), jnp.bfloat16),
    "NVFP4": (WeightFormat("uint4", (1, 16), False, "bfloat16", False, True, FP4), jnp.bfloat16),
    "fp8": (Precision.named("bfloat16", "fp8").mlp_format, jnp.bfloat16),
    "int4 in groups of 128": (WeightFormat("int4", (1, 128), True), jnp.bfloat16),
    "int4 under float32": (Precision.named("float32", "int4").mlp_format, jnp.float32),
}


@pytest.fixture(scope="module")
def configs(shared):
    whole = [json.loads(path.read_text()) for path in (shared / "qwen" / "configs").glob("*.json")]
    assert whole
    return [config.get("text_config", config) for config in whole]


def compile_matmuls(target, weight_format, dtype, shapes, heights):
    """All in one program, which is quicker than a program each."""
    kernel, shapes = target.kernels.grouped_matmul, sorted(shapes)
    if target.platform == "gpu":
        # Its blocks are the same for every matrix, so only the grid's extremes can fail.
        shapes = {pick(shapes, key=lambda s: s[side]) for pick in (min, max) for side in (1, 2)}
    problems = [
        (
            jax.ShapeDtypeStruct((8, height, inputs), dtype),
            weight_format.describe((groups, round_up(outputs), inputs), dtype),
        )
        for groups, outputs, inputs in shapes
        for height in heights
    ]

    def run(problems, groups, count):
        return [kernel.run(x, weight, groups, count, jnp.float32) for x, weight in problems]

    compiled = target.compile(run, (problems, integers(8), integers()))
    assert target.kernel_count(compiled) == len(problems)


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n == "int4" else pytest.mark.slow) for n in FORMATS]
)
def test_mlps(target, configs, name):
    shapes = set()
    for config in configs:
        width = config.get("moe_intermediate_size") or config["intermediate_size"]
        groups, hidden = 16 if "num_experts" in config else 1, config["hidden_size"]
        shapes |= {(groups, 2 * width, hidden), (groups, hidden, width)}
    heights = target.kernels.grouped_matmul.tile_rows
    compile_matmuls(target, *FORMATS[name], shapes, heights[-1:])  # the highest needs most memory


@pytest.mark.slow
def test_projections_and_output_heads(target, configs):
    shapes = set()
    for config in configs:
        hidden, head = config["hidden_size"], config["head_dim"]
        queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
        shapes |= {(1, side, hidden) for side in (queries, keys, config["vocab_size"])}
        shapes.add((1, hidden, queries))
    heights = target.kernels.grouped_matmul.tile_rows
    compile_matmuls(target, *FORMATS["int8"], shapes, heights[-1:])


@pytest.mark.parametrize("name", FORMATS | RARER_FORMATS)
def test_other_tile_heights_and_formats(target, name):
    heights = target.kernels.grouped_matmul.tile_rows
    if name != "int8":
        heights = heights[:1] if name in FORMATS else [heights[0], heights[-1]]
    compile_matmuls(target, *(FORMATS | RARER_FORMATS)[name], [(128, 2048, 768)], heights)


@pytest.mark.parametrize(
    ("tokens", "dtype", "stored"),
    [
        (64, "bfloat16", "bfloat16"),
        (2048, "bfloat16", "bfloat16"),
        pytest.param(2048, "bfloat16", "int8", marks=pytest.mark.slow),
        pytest.param(64, "float32", "float32", marks=pytest.mark.slow),
        pytest.param(2048, "float32", "float32", marks=pytest.mark.slow),
    ],
)
def test_attention(target, configs, tokens, dtype, stored):
    shapes = {(c["num_attention_heads"], c["num_key_value_heads"], c["head_dim"]) for c in configs}
    shapes.add((16, 8, target.kernels.paged_attention.head_alignment))  # Granite's heads of 64
    if target.platform == "gpu":
        shapes = {s[2]: s for s in sorted(shapes)}.values()  # a block has one head, of any number
    for heads in sorted(shapes):
        compiled = target.compile(*programs.attention(target.kernels, tokens, heads, dtype, stored))
        assert target.kernel_count(compiled) == 1


@pytest.mark.parametrize("name", ["int8", "fp8 blocks"])
def test_8_bit_activations(target, name):
    kernel = with_options(target.kernels.grouped_matmul, quantize_x=True)
    kernels = dataclasses.replace(target.kernels, grouped_matmul=kernel)
    program = programs.matmul(kernels, 2048, QWEN36_35B.matrices[0], FORMATS[name][0])
    assert target.kernel_count(target.compile(*program)) == (2 if target.platform == "gpu" else 1)


def test_gated_delta(target, configs):
    """A prefill step has both forms."""
    keys = ("num_key_heads", "num_value_heads", "key_head_dim", "value_head_dim")
    shapes = {tuple(c.get(f"linear_{key}") for key in keys) for c in configs} - {(None,) * 4}
    assert shapes
    # Shapes that differ only in having fewer heads give the same kernels.
    for heads in {s[2:]: s for s in sorted(shapes)}.values():
        program = programs.delta_rule(target.kernels, 2048, heads)
        compiled = target.compile(*program, donate_argnums=1)
        assert target.kernel_count(compiled) == (3 if target.platform == "gpu" else 2)
        assert compiled.memory_analysis().temp_size_in_bytes < 2**30, "the states were copied"
