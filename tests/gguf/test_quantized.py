"""Files that llama-quantize wrote hold, on the device, the numbers that llama.cpp reads in them."""

import gguf
import numpy as np
import pytest

from callwright.kernels_pallas.registry import kernels_for
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.layers.linear import linears_of
from callwright.model.sharding.parameters import bytes_per_device
from tests.checkpoints import TEXT, random_tokens, write_checkpoint
from tests.gguf.llama_cpp import convert, tool
from tests.model.checkpoint.formats.test_quantized import assert_same_matrices, described
from tests.model.stepping import load, stepped_logprobs

# The K and IQ types need rows of 256 weights.
WIDE = {
    "hidden_size": 256,
    "moe_intermediate_size": 256,
    "num_experts": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 128,
    "initializer_range": 0.05,
}
HYBRID = WIDE | {
    "shared_expert_intermediate_size": 256,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 128,
}
TYPES = """
    Q4_0 Q4_1 Q5_0 Q5_1 Q8_0 Q2_K Q3_K_M Q4_K_M Q5_K_M Q6_K IQ1_S IQ1_M IQ2_XXS IQ2_XS IQ2_M IQ3_XXS
    IQ3_S IQ4_NL IQ4_XS TQ1_0 TQ2_0 MXFP4_MOE
"""
# As in Unsloth's dynamic mixes, but with each gate unlike its up projection too.
DYNAMIC = [
    "ffn_gate_exps=q4_k",
    "0.ffn_up_exps=q5_k",
    "ffn_down_exps=q5_k",
    "attn_k=q8_0",
    "attn_v=q6_k",
]


@pytest.fixture(scope="module")
def unquantized(tmp_path_factory):
    """A Qwen3 MoE, a hybrid, and an importance matrix for the first."""
    folder = tmp_path_factory.mktemp("gguf")
    files = folder / "moe.gguf", folder / "hybrid.gguf", folder / "imatrix.gguf"
    moe = write_checkpoint(folder / "moe", **WIDE)
    hybrid = write_checkpoint(folder / "hybrid", "qwen3_5_moe_text", **HYBRID)
    convert([moe, files[0]], [hybrid, files[1], "--no-mtp"])
    (folder / "text").write_text(TEXT)
    tool("imatrix", "-m", files[0], "-f", folder / "text", "-o", files[2], "-c", 64, "--chunks", 2)
    return files


def quantized(source, folder, kind, *flags):
    """The file, and llama.cpp's own expansion of it."""
    file, expanded = folder / "quantized.gguf", folder / "expanded.gguf"
    tool("quantize", *flags, source, file, kind, 1)
    tool("quantize", "--allow-requantize", file, expanded, "F32", 1)
    return file, expanded


def formats(model):
    return {path: linear.formats for path, linear in linears_of(model).items()}


def assert_same_outputs(model, expected):
    kernels, tokens = kernels_for("xla", "cpu"), [random_tokens(26)]
    ours, theirs = (stepped_logprobs(one, kernels, tokens, 24, 2) for one in (model, expected))
    assert np.abs(ours[0] - theirs[0]).max() < 1e-3


@pytest.mark.parametrize("kind", TYPES.split())
def test_each_type_loads_exactly(unquantized, tmp_path, kind, caplog):
    file, expanded = quantized(unquantized[0], tmp_path, kind, "--imatrix", unquantized[2])
    model = load(file)
    assert_same_matrices(model, load(expanded))
    assert "float" not in {one.encoding for own in formats(model).values() for one in own}
    assert formats(model) == formats(described(Checkpoint(file).read_json("config.json")))
    is_narrow = kind.lstrip("ITQ")[0] in "123"
    assert sum("widened" in line for line in caplog.messages) == is_narrow


@pytest.mark.parametrize("mix", [[], DYNAMIC], ids=["Q4_K_M", "dynamic"])
def test_a_mix_of_types_stays_near_the_size_of_its_file(unquantized, tmp_path, mix):
    flags = [part for one in mix for part in ("--tensor-type", one)]
    file, expanded = quantized(unquantized[0], tmp_path, "Q4_K_M", *flags)
    model, expected = load(file), load(expanded)
    assert_same_matrices(model, expected)
    assert_same_outputs(model, expected)
    assert bytes_per_device(model) < 1.3 * sum(one.n_bytes for one in gguf.GGUFReader(file).tensors)


def test_a_hybrids_value_heads_are_reordered_while_packed(unquantized, tmp_path):
    file, expanded = quantized(unquantized[1], tmp_path, "Q4_K_M")
    model, expected = load(file), load(expanded)
    assert "float" not in {one.encoding for one in model.delta.output.formats}
    assert_same_matrices(model, expected)
    assert_same_outputs(model, expected)


def test_a_split_file_opens_by_any_part(unquantized, tmp_path):
    tool("gguf-split", "--split-max-tensors", 10, unquantized[0], tmp_path / "moe")
    expected = load(unquantized[0])
    for place in (tmp_path, *sorted(tmp_path.iterdir())[:2]):
        assert_same_matrices(load(place), expected)
