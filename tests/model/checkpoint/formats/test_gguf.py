"""GGUF, without llama.cpp at hand. tests/gguf has the tests that run it."""

import shutil
import tracemalloc
from types import SimpleNamespace

import gguf
import jax
import numpy as np
import pytest

from callwright.kernels_pallas.common.weight import dequantize
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.gguf import report_growth
from callwright.model.checkpoint.formats.gguf.block_types import BLOCK_TYPES
from callwright.model.checkpoint.formats.gguf.choice import choose_model, is_own_folder, towers_for
from callwright.model.checkpoint.formats.gguf.matrix import BlockMatrix
from callwright.model.checkpoint.formats.unpacked import common_format, repack_rows
from callwright.model.errors import CheckpointError
from callwright.serve.engine.defaults import default_sampling, end_tokens
from callwright.serve.prompts.template import template_sources
from tests.fixtures.templates import MINIMAL
from tests.model.gguf_files import TINY, offset_of, with_number
from tests.model.stepping import load

IN_THE_LIBRARY = [name for name in BLOCK_TYPES if hasattr(gguf.quants, name)]


def random_blocks(name):
    """Random bytes, which reach every code, and their floats. The scales are ordinary ones."""
    kind = BLOCK_TYPES[name]
    shape = 400, 256 // kind.weights * kind.byte_count
    highest = 254 if name == "NVFP4" else 255  # which is no scale of that type
    data = np.random.default_rng(0).integers(0, highest + 1, shape, np.uint8)
    with np.errstate(all="ignore"):
        floats = gguf.dequantize(data, gguf.GGMLQuantizationType[name])
    is_ordinary = ((floats == 0) | (np.abs(floats) > 1e-35) & (np.abs(floats) < 1e37)).all(1)
    return data[is_ordinary][:128], floats[is_ordinary][:128]


def held(name, data, stored):
    matrix = jax.jit(BLOCK_TYPES[name].unpack)(data)
    return jax.jit(dequantize)(repack_rows(matrix, 0, len(data), stored, "float32"))


@pytest.mark.parametrize("name", IN_THE_LIBRARY)
def test_every_code_of_every_type_means_what_the_library_says(name):
    kind, (data, floats) = BLOCK_TYPES[name], random_blocks(name)
    assert gguf.GGML_QUANT_SIZES[kind.number] == (kind.weights, kind.byte_count)
    np.testing.assert_array_equal(held(name, data, kind.format), floats)


@pytest.mark.parametrize(
    ("names", "encoding"),
    [("Q4_K Q5_K", "uint5"), ("Q4_K Q3_K", "int5"), ("Q4_0 Q6_K", "int6"), ("IQ4_XS Q5_1", "int8")],
)
def test_a_gate_and_an_up_projection_of_two_types_share_an_exact_format(names, encoding):
    shared = common_format(BLOCK_TYPES[name].format for name in names.split())
    assert shared.encoding == encoding
    for name in names.split():
        data, floats = random_blocks(name)
        np.testing.assert_array_equal(held(name, data, shared), floats)


def test_the_file_alone_gives_the_defaults_the_end_token_and_the_template(tmp_path):
    checkpoint = Checkpoint(shutil.copy(TINY, tmp_path / "sha256-with-no-suffix"))
    sampling = default_sampling(checkpoint)
    assert (sampling.temperature, sampling.top_k) == (0.7, 20)
    assert end_tokens(checkpoint)[0] == 2
    assert template_sources(checkpoint, None).default == MINIMAL


def test_a_quantized_file_is_not_quantized_again():
    with pytest.raises(CheckpointError, match="quantized already"):
        load(TINY, quantize="fp8")


def replaced(old, new):
    return TINY.read_bytes().replace(old, new)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "not a GGUF file"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "not a GGUF file"),
        (lambda: b"GGUF", "truncated"),
        (lambda: TINY.read_bytes()[:3000], "truncated"),
        (lambda: TINY.read_bytes()[:-100], "truncated.*ends at byte"),
        (lambda: with_number(4, 9, 4), "version 9"),
        (lambda: with_number(4, 3 << 24, 4), "big-endian"),
        (lambda: with_number(8, 1 << 60), "claims .* tensors"),
        (lambda: with_number(16, 1 << 60), "claims .* keys"),
        (lambda: with_number(24, 1 << 62), "claims more than it holds"),
        (lambda: with_number(offset_of("tokenizer.ggml.tokens", 4), 1 << 40), "claims .* items"),
        (lambda: with_number(offset_of("tokenizer.ggml.tokens", 4), 1 << 21), "claims more"),
        (lambda: with_number(offset_of("output.weight", 3), 1 << 50), "output.weight ends at"),
        (lambda: with_number(offset_of("output.weight", 3), 100), "not whole blocks"),
        (lambda: with_number(offset_of("output.weight", 4), 99, 4), "unknown tensor type 99"),
        (lambda: with_number(offset_of("output.weight"), 1 << 63), "output.weight ends at"),
        (lambda: with_number(offset_of("qwen35moe.block_count"), 1 << 31, 4), "lacks the tensor"),
        (lambda: with_number(offset_of("qwen35moe.expert_count"), 1 << 31, 4), "expert_count"),
        (lambda: with_number(offset_of("qwen35moe.ssm.group_count"), 1, 4), "imply .* rows"),
        (lambda: replaced(b"qwen35moe", b"mistral99"), "unknown architecture.*mistral99"),
        (lambda: replaced(b"context_length", b"context_lengtx"), "lacks .*context_length"),
        (lambda: replaced(b"gpt-2", b"gpt-9"), "unknown tokenizer.*gpt-9"),
        (lambda: replaced(b"blk.1.attn_k.", b"blk.1.attn_x."), "lacks .*k_proj"),
    ],
)
def test_a_faulty_file_is_explained_with_no_large_allocation(tmp_path, make, cause):
    (file := tmp_path / "model.gguf").write_bytes(make())
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=cause):
            load(file)
        assert tracemalloc.get_traced_memory()[1] < 20e6
    finally:
        tracemalloc.stop()


def test_a_missing_file_or_part_is_named(tmp_path):
    with pytest.raises(CheckpointError, match=r"absent\.gguf is missing"):
        Checkpoint(tmp_path / "absent.gguf")
    with pytest.raises(CheckpointError, match=r"a-00002-of-00003\.gguf is missing"):
        Checkpoint(shutil.copy(TINY, tmp_path / "a-00001-of-00003.gguf"))


REPOSITORY = [
    "README.md",
    "imatrix_unsloth.gguf",
    "M-A3B-Q4_K_M.gguf",
    "M-A3B-Q4_K_S.gguf",
    "M-A3B-Q2_K.gguf",
    "M-A3B-Q2_K_L.gguf",
    "m-a3b.i1-iq3_xxs.gguf",
    *(f"UD-Q4_K_XL/M-A3B-UD-Q4_K_XL-0000{n}-of-00002.gguf" for n in (1, 2)),
    *(f"mmproj-{kind}.gguf" for kind in ("F32", "F16", "BF16")),
]


@pytest.mark.parametrize(
    ("wanted", "index"),
    [
        ("Q4_K_M", 2),
        ("q2_k", 4),
        ("IQ3_XXS", 6),
        ("UD-Q4_K_XL", 7),
        ("Q4_K_XL", 7),
        ("M-A3B-Q4_K_S.gguf", 3),
    ],
)
def test_a_quantization_is_chosen_by_its_whole_name(wanted, index):
    assert choose_model(REPOSITORY, wanted, "a/b") == REPOSITORY[index]


@pytest.mark.parametrize("wanted", [None, "Q4_K", "BF16"])
def test_with_no_choice_that_fits_the_choices_are_listed(wanted):
    with pytest.raises(
        CheckpointError, match=r"Q2_K, Q2_K_L, Q4_K_M, Q4_K_S, UD-Q4_K_XL, IQ3_XXS$"
    ):
        choose_model(REPOSITORY, wanted, "a/b")


def test_an_importance_matrix_is_no_model():
    assert choose_model(["X-imatrix.gguf", "X-Q8_0.gguf"], None, "a/b") == "X-Q8_0.gguf"
    assert choose_model(["X-Q8_0-imatrix.gguf"], None, "a/b") == "X-Q8_0-imatrix.gguf"


def test_a_model_gets_its_own_mmproj_file():
    best_first = [f"mmproj-{kind}.gguf" for kind in ("BF16", "F16", "F32")]
    assert (
        towers_for(REPOSITORY, REPOSITORY[2]) == towers_for(REPOSITORY, REPOSITORY[7]) == best_first
    )
    assert towers_for(["A-Q8_0.gguf", "other/mmproj-F16.gguf"], "A-Q8_0.gguf") == []
    models = ["A-Q8_0.gguf", "A-F16-split-00001-of-00002.gguf", "B-Q8_0.gguf", "C-Q8_0.gguf"]
    first, second = towers = "mmproj-A-F16.gguf", "B.mmproj-f16.gguf"
    found = [towers_for([*models, *towers], name) for name in models]
    assert found == [[first], [first], [second], []]


@pytest.mark.parametrize(
    ("folder", "is_own"),
    [("Q8_0", True), ("Qwen_X-Q8_0", True), ("Qwen_X", False), ("all-my-Q8_0", False)],
)
def test_the_mmproj_file_may_be_above_a_folder_of_parts(folder, is_own):
    assert is_own_folder(folder, "Qwen_X-Q8_0-00001-of-00002.gguf") == is_own


def test_the_cost_of_widening_is_that_of_the_shared_format(caplog):
    def matrix(name):
        shape = 1000, 1024 // BLOCK_TYPES[name].weights * BLOCK_TYPES[name].byte_count
        return BlockMatrix(SimpleNamespace(block_type=name, shape=shape))

    pair = matrix("IQ4_XS"), matrix("Q4_K")
    formats = [BLOCK_TYPES[one.blocks.block_type].format for one in pair]
    report_growth(zip(pair, formats, strict=True))
    assert not caplog.messages
    report_growth((one, common_format(formats)) for one in pair)
    assert "IQ4_XS, Q4_K are widened, with no loss. They take 2.30MB, against 1.12MB" in caplog.text
