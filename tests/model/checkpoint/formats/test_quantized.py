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
    NVFP4,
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


def assert_same_matrices(quantized, exact, rtol=0):
    """To the bit. The columns that are only padding meet zeros, and may hold anything."""

    def matrices(linear):
        stacks = [np.asarray(dequantize(stack.weight)) for stack in linear.stacks]
        return np.array([stacks[n][i] for n, i in map(linear.place_of, range(linear.layer_count))])

    for ours, theirs in zip(*(linears_of(one).values() for one in (quantized, exact)), strict=True):
        ours, theirs = matrices(ours), matrices(theirs)
        is_real = theirs.reshape(-1, theirs.shape[-1]).any(0)
        np.testing.assert_allclose(ours[..., is_real], theirs[..., is_real], rtol=rtol)


def assert_matches_transformers(model, exact):
    tokens = random_tokens(24)
    (actual,) = stepped_logprobs(model, kernels_for("xla", "cpu"), [tokens], chunk=24)
    assert np.abs(actual - reference_logprobs(exact, tokens)[0]).max() < 1e-3


@pytest.mark.parametrize("name", FORMATS)
def test_a_format_loads_with_no_second_rounding(original, tmp_path, name):
    quantized, exact = quantized_twins(original, tmp_path, *FORMATS[name]())
    model = load(quantized)
    assert_same_matrices(model, load(exact))
    kind = "fp8" if "fp8" in name.lower() else "int8" if "8" in name else "int4"
    assert quantization_of(model) == kind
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


@pytest.mark.parametrize("name", NVFP4)
def test_nvfp4_stays_packed(original, tmp_path, name):
    quantized, exact = quantized_twins(original, tmp_path, *NVFP4[name]())
    model = load(quantized)
    assert_same_matrices(model, load(exact), rtol=3e-7)  # three factors, in another order
    assert encodings(model)["experts.down"] == ["uint4"] * 2
    assert encodings(model) == encodings(described(Checkpoint(quantized).read_json("config.json")))
    assert_matches_transformers(model, exact)


def test_modelopts_settings_in_a_file_of_their_own(original, tmp_path):
    quantized, exact = quantized_twins(original, tmp_path, NVFP4["ModelOpt"]()[0], None)
    settings = {"quantization": {"quant_algo": "NVFP4", "exclude_modules": ["lm_head"]}}
    (quantized / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_same_matrices(load(quantized), load(exact), rtol=3e-7)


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
    assert not model.experts.down.formats[0].has_zero_points
    assert_same_matrices(model, exact)


def _group(**weights):
    return {"quant_method": "compressed-tensors", "config_groups": {"0": {"weights": weights}}}


@pytest.mark.parametrize(
    ("config", "name"),
    [
        ({"quant_method": "gptq", "bits": 3}, "GPTQ int3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "marlin"),
        ({"quant_method": "awq", "version": "GEMV"}, "gemv"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes"),
        ({"quant_method": "modelopt", "quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "e5m2"),
        (_group(num_bits=4, type="float", strategy="group"), "MXFP4"),
        (_group() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24"),
        (_group() | {"transform_config": {"config_groups": {}}}, "transform"),
    ],
)
def test_another_format_is_refused_by_name(config, name):
    with pytest.raises(CheckpointError, match=f"{name}.*--quantize"):
        method_of({"quantization_config": config})


def test_mlx_is_refused_by_name():
    with pytest.raises(CheckpointError, match="MLX"):
        method_of({"quantization": {"bits": 4}, "quantization_config": {"bits": 4}})


@pytest.mark.parametrize(
    ("part", "change", "cause"),
    [
        ("g_idx", lambda tensor: tensor + 1, "does not name a group"),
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


def test_experts_that_differ_share_a_format_that_holds_them_all(original, tmp_path):
    twins = quantized_twins(original, tmp_path, *FORMATS["awq"](), lambda name: "experts.1" in name)
    assert_same_matrices(*map(load, twins))


@pytest.mark.parametrize("stated", [{}, {"checkpoint_format": "gptq"}])
def test_symmetric_zero_points_that_are_stored_as_8(original, tmp_path, stated):
    pack, config = prepacked("gptq")

    def as_qwen(name, tensor):
        parts, exact = pack(name, tensor)
        return parts | {(key := name.replace("weight", "qzeros")): parts[key] + 0x11111111}, exact

    assert_same_matrices(*map(load, quantized_twins(original, tmp_path, as_qwen, config | stated)))


def test_act_order_loads_exactly_as_floats_and_says_so(original, tmp_path, caplog):
    folder, exact = quantized_twins(original, tmp_path, *prepacked("gptq-act-order"))
    assert_same_matrices(load(folder), load(exact))
    assert len([one for one in caplog.messages if "act-order" in one]) == 1
    assert encodings(load(folder, quantize="int8")) == encodings(load(exact, quantize="int8"))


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
    for name, path in (("27B", "dense.down"), ("35B-A3B", "experts.down")):
        found = encodings(described(read(f"Qwen3.6-{name}-NVFP4")))
        assert {*found[path], *found["head"]} == {"uint4"}
        assert {*found["delta.qkv"], *found["attention.query"]} == {"fp8"}
