"""Published quantized checkpoints load exactly, or are refused by name."""

import json

import numpy as np
import pytest
import torch

from callwright.kernels_pallas.common.weight import dequantize
from callwright.kernels_pallas.registry import kernels_for
from callwright.model.checkpoint.describe import describe_model, quantization_of
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.quantized import method_of
from callwright.model.checkpoint.ngram_table import ngram_tables
from callwright.model.config import Precision
from callwright.model.errors import CheckpointError
from callwright.model.families import read_config
from callwright.model.layers.linear import linears_of
from callwright.model.sharding.parameters import bytes_per_device
from tests.checkpoints import (
    edit_json,
    edit_tensors,
    random_tokens,
    reference_logprobs,
    write_checkpoint,
)
from tests.model.quantized_checkpoints import (
    FORMATS,
    SQUARE,
    block_fp8,
    is_projection,
    prepacked,
    quantized_twins,
)
from tests.model.stepping import load, stepped_logprobs

QUERY = "model.layers.0.self_attn.q_proj"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("square"), **SQUARE, num_experts=3)


def described(values, quantize="none"):
    return describe_model(read_config(values), Precision.named("bfloat16", quantize), values=values)


def encodings(model):
    return {path: [one.encoding for one in own.formats] for path, own in linears_of(model).items()}


def assert_same_matrices(quantized, exact):
    """To the bit. The columns that are only padding meet zeros, and may hold anything."""

    def matrices(linear):
        stacks = [np.asarray(dequantize(stack.weight)) for stack in linear.stacks]
        return np.array([stacks[n][i] for n, i in map(linear.place_of, range(linear.layer_count))])

    for ours, theirs in zip(*(linears_of(one).values() for one in (quantized, exact)), strict=True):
        ours, theirs = matrices(ours), matrices(theirs)
        is_real = theirs.reshape(-1, theirs.shape[-1]).any(0)
        np.testing.assert_array_equal(ours[..., is_real], theirs[..., is_real])


def assert_matches_transformers(model, exact):
    tokens = random_tokens(24)
    (actual,) = stepped_logprobs(model, kernels_for("xla", "cpu"), [tokens], chunk=24)
    assert np.abs(actual - reference_logprobs(exact, tokens)[0]).max() < 1e-3


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_loads_with_no_second_rounding(original, tmp_path, name):
    quantized, exact = quantized_twins(original, tmp_path, *FORMATS[name]())
    model = load(quantized)
    assert_same_matrices(model, load(exact))
    assert quantization_of(model) == {"W8": "int8", "FP": "fp8", "bl": "fp8"}.get(name[:2], "int4")
    # `plan` has only the config.
    expected = described(Checkpoint(quantized).read_json("config.json"))
    assert encodings(model) == encodings(expected)


@pytest.mark.parametrize(
    ("name", "lists"),
    [
        ("awq", {"modules_to_not_convert": ["model.layers.0.", "k_proj", "mlp.gate"]}),
        ("gptq", {"dynamic": {r"-:.*\.layers\.0\.": {}, "-:.*k_proj": {}}}),
        ("block fp8", {"modules_to_not_convert": ["lm_head", "model.layers.0", "k_proj", "*vis"]}),
        ("W8A8", {"ignore": ["lm_head", r"re:model\.layers\.0\.", "re:.*k_proj$"]}),
    ],
)
def test_listed_modules_and_layers_stay_unquantized(original, tmp_path, name, lists):
    def chosen(tensor):
        return is_projection(tensor) and ".layers.0." not in tensor and "k_proj" not in tensor

    pack, config = FORMATS[name]()
    quantized, exact = quantized_twins(original, tmp_path, pack, config | lists, chosen)
    model = load(quantized)
    assert encodings(model) == encodings(described(Checkpoint(quantized).read_json("config.json")))
    assert encodings(model)["experts.down"] == ["float", quantization_of(model)]
    assert_matches_transformers(model, exact)


def test_embeddings_and_routers_may_be_quantized_too(original, tmp_path):
    def chosen(name):
        return "norm" not in name

    quantized, exact = quantized_twins(original, tmp_path, *FORMATS["W4A16 asymmetric"](), chosen)
    assert_matches_transformers(load(quantized), exact)


@pytest.mark.parametrize("width", [40, 128])
@pytest.mark.parametrize("is_transposed", [False, True])
def test_fused_experts_in_fp8(tmp_path, width, is_transposed):
    """At a width of 40, one block of scales spans the gate and the up projection."""
    save = {"save_original_format": False}
    original = write_checkpoint(
        tmp_path / "in", "qwen3_vl_moe", save=save, moe_intermediate_size=width
    )

    def is_experts(name):
        return ".experts." in name

    if is_transposed:
        edit_tensors(
            original,
            lambda all: all.update({k: v.mT.contiguous() for k, v in all.items() if is_experts(k)}),
        )
    quantized, exact = quantized_twins(original, tmp_path, *block_fp8(), is_experts)
    assert_same_matrices(load(quantized), load(exact))


def test_an_ngram_table_in_fp8(tmp_path):
    def pack(name, tensor):
        values = (tensor * 64).to(torch.float8_e4m3fn)
        scale = {
            name.split("ngram_embedding")[0] + "ngram_embedding.weight_scale": torch.ones(1) / 64
        }
        return {name: values} | scale, values.float() / 64

    original, config = write_checkpoint(tmp_path / "in", "qwen4_exp_text"), {"quant_method": "fp8"}
    twins = quantized_twins(
        original, tmp_path, pack, config, lambda name: "ngram_embedding" in name
    )
    tables = (ngram_tables(Checkpoint(one), load(one).config.ngrams)[0] for one in twins)
    np.testing.assert_array_equal(*(table.embed(random_tokens(9), 0, 9) for table in tables))


def test_autogptqs_habits(original, tmp_path):
    """It writes a bias of zeros for every matrix, and reads each zero point plus one, in 4 bits."""
    pack, config = prepacked("gptq-v2")

    def as_autogptq(name, tensor):
        parts, exact = pack(name, tensor)
        words = parts[key := name.replace("weight", "qzeros")]
        lowered = sum((((words >> shift) - 1) & 15) << shift for shift in range(0, 32, 4))
        return parts | {
            key: lowered,
            name.replace("weight", "bias"): torch.zeros(len(exact)),
        }, exact

    config |= {"checkpoint_format": "gptq"}
    assert_same_matrices(*map(load, quantized_twins(original, tmp_path, as_autogptq, config)))


@pytest.mark.parametrize("name", ["W4A16", "FP8 by channel"])
def test_zero_points_that_a_symmetric_scheme_need_not_have_saved(original, tmp_path, name):
    pack, config = FORMATS[name]()

    def with_zeros(own, tensor):
        parts, exact = pack(own, tensor)
        dtype = parts[own].dtype if own in parts else torch.int8
        return parts | {
            f"{own}_zero_point": torch.zeros_like(parts[f"{own}_scale"], dtype=dtype)
        }, exact

    model, exact = map(load, quantized_twins(original, tmp_path, with_zeros, config))
    assert model.experts.down.stacks[0].zero_points is None
    assert_same_matrices(model, exact)


def _group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "gptq", "desc_act": True}, "act-order GPTQ"),
        ({"quant_method": "gptq", "bits": 3}, "GPTQ int3"),
        ({"quant_method": "gptq", "dynamic": {".*attn": {"bits": 8}}}, "GPTQ int8"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4"}, "NVFP4"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (_group(num_bits=4, type="float", strategy="tensor_group"), "NVFP4"),
        (_group(num_bits=4, group_size=128, actorder="group"), "act-order"),
        (_group(num_bits=8) | {"format": "pack-quantized"}, "int8 in the pack-quantized"),
        (_group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (_group() | {"transform_config": {"config_groups": {}}}, "transform"),
    ],
)
def test_another_format_is_refused_by_name(config, name):
    with pytest.raises(CheckpointError, match=f"{name}.*--quantize"):
        method_of({"quantization_config": config})


def test_gguf_and_mlx_are_refused_by_name(tmp_path):
    (tmp_path / "model-Q4_K_M.gguf").write_bytes(b"GGUF")
    for place in (tmp_path, tmp_path / "model-Q4_K_M.gguf", "Qwen/Qwen3-30B-A3B-GGUF"):
        with pytest.raises(CheckpointError, match=r"GGUF, which.*--quantize"):
            Checkpoint(place)
    with pytest.raises(CheckpointError, match="MLX"):
        method_of({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}})


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("g_idx", lambda tensor: tensor.flip(0), "act-order GPTQ"),
        ("qzeros", lambda tensor: tensor + 1, "says sym"),
        ("qzeros", lambda tensor: tensor[1:], "does not fit"),
        ("qzeros", None, "lacks"),
        ("scales", lambda tensor: tensor[1:], "does not fit"),
        ("scales", None, "is I32"),
        ("qweight", lambda tensor: tensor.char(), "is I8"),
    ],
)
def test_a_faulty_tensor_is_named(original, tmp_path, part, change, cause):
    def edit(tensors):
        tensor = tensors.pop(f"{QUERY}.{part}")
        tensors.update({f"{QUERY}.{part}": change(tensor)} if change else {})

    folder, _ = quantized_twins(original, tmp_path, *FORMATS["gptq"]())
    edit_tensors(folder, edit)
    with pytest.raises(CheckpointError, match=cause) as raised:
        load(folder)
    assert QUERY in str(raised.value)


def test_experts_of_one_layer_must_be_alike(original, tmp_path):
    folder, _ = quantized_twins(
        original, tmp_path, *FORMATS["awq"](), lambda name: "experts.1" in name
    )
    with pytest.raises(CheckpointError, match="must be quantized alike"):
        load(folder)


def test_quantized_tensors_need_a_config_that_says_so(original, tmp_path):
    folder, _ = quantized_twins(original, tmp_path, *FORMATS["block fp8"]())
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(CheckpointError, match="is F8_E4M3"):
        load(folder)


def test_the_real_configs(shared):
    def read(name):
        return json.loads((shared / "qwen" / "configs" / f"{name}.json").read_text())

    for name, gigabytes in (("Qwen3-30B-A3B-FP8", 31), ("Qwen3.5-122B-A10B-FP8", 125)):
        model = described(read(name), "fp8")
        floats = {path for path, own in encodings(model).items() if set(own) != {"fp8"}}
        assert floats == {"embedding", "head"}
        assert round(bytes_per_device(model) / 1e9) == gigabytes
        with pytest.raises(CheckpointError, match=r"quantized already \(fp8\)"):
            described(read(name), "int4")
    for name in ("Qwen3.6-27B-NVFP4", "Qwen3.6-35B-A3B-NVFP4"):
        with pytest.raises(CheckpointError, match="NVFP4"):
            described(read(name))
