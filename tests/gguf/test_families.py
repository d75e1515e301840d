"""Each family, as llama.cpp's converter writes it in F32, is the model that transformers runs."""

import shutil

import numpy as np
import pytest
import safetensors.numpy

from callwright.kernels_pallas.registry import kernels_for
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.gguf.header import read_header
from callwright.model.checkpoint.formats.orbax.save import convert as convert_checkpoint
from callwright.model.checkpoint.ngram_table import ngram_tables
from callwright.model.checkpoint.storage import Store
from callwright.model.errors import CheckpointError
from callwright.model.sharding.parameters import parameters_of
from callwright.serve.engine import EngineOptions
from callwright.serve.engine.runner.deployment import abstract_model
from tests.checkpoints import (
    edit_json,
    edit_tensors,
    random_tokens,
    reference_logprobs,
    reference_model,
    write_checkpoint,
)
from tests.gguf.llama_cpp import convert
from tests.model.gguf_files import TINY
from tests.model.stepping import load, stepped_logprobs
from tests.serve.families.mtp import ReferenceHead

YARN = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 4.0,
    "original_max_position_embeddings": 512,
}
CASES = {
    "granitemoe": ("granitemoe", {}, []),
    "qwen3": ("qwen3", {}, []),
    "qwen3 with YaRN, fused": ("qwen3", {"rope_parameters": YARN}, ["--fuse-qkv"]),
    "qwen3_moe": ("qwen3_moe", {}, []),
    "qwen3_next": ("qwen3_next", {}, ["--no-mtp"]),
    "qwen3_vl": ("qwen3_vl", {}, []),
    "qwen3_vl_moe": ("qwen3_vl_moe", {}, []),
    "qwen3_5": ("qwen3_5", {}, ["--no-mtp"]),
    "qwen3_5_moe": ("qwen3_5_moe", {}, ["--fuse-gate-up-exps"]),
    "qwen4_exp": ("qwen4_exp", {}, ["--no-mtp"]),
    "smollm3": ("smollm3", {}, []),
}


@pytest.fixture(scope="module")
def converted(tmp_path_factory):
    """For each case, transformers' folder and the GGUF file."""
    pairs, commands = {}, []
    for case, (family, settings, flags) in CASES.items():
        folder = write_checkpoint(tmp_path_factory.mktemp("model"), family, **settings)
        _as_published(folder, family)
        file = tmp_path_factory.mktemp("gguf") / "tiny-F32.gguf"
        pairs[case] = folder, file
        commands.append([folder, file, *flags])
        if "vision_config" in Checkpoint(folder).read_json("config.json"):
            halves = '{"image_mean": [0.5, 0.5, 0.5], "image_std": [0.5, 0.5, 0.5]}'
            (folder / "preprocessor_config.json").write_text(halves)
            commands.append([folder, file.with_name("mmproj-tiny-F32.gguf"), "--mmproj"])
    convert(*commands)
    return pairs


def _as_published(folder, family):
    """The converter knows the published checkpoints, which transformers does not quite write."""
    text = Checkpoint(folder).read_json("config.json").get("text_config")
    if family == "qwen3_5_moe":
        head = ReferenceHead(reference_model(folder))
        edit_tensors(folder, lambda tensors: tensors.update(head.tensors()))
        edit_json(folder / "config.json", text_config=text | {"mtp_num_hidden_layers": 1})
    if family == "qwen3_vl_moe":
        tensors = safetensors.numpy.load_file(folder / "model.safetensors")
        for name, tensor in tensors.items():
            if ".experts." in name and tensor.shape in ((6, 80, 72), (6, 72, 40)):
                tensors[name] = np.ascontiguousarray(tensor.swapaxes(1, 2))
        safetensors.numpy.save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def assert_same_arrays(model, expected):
    ours, theirs = parameters_of(model), parameters_of(expected)
    assert ours.keys() == theirs.keys()
    for path, parameter in ours.items():
        np.testing.assert_allclose(parameter[...], theirs[path][...], atol=1e-6, err_msg=path)


@pytest.mark.parametrize("case", CASES)
def test_a_converted_model_matches_transformers(converted, case):
    folder, file = converted[case]
    model, tokens = load(file), random_tokens(40)
    assert_same_arrays(model, original := load(folder))  # the vision tower's too
    assert model.config.vision == original.config.vision
    assert model.config.rotary == original.config.rotary
    tables = ngram_tables(Checkpoint(file), model.config.ngrams)
    (actual,) = stepped_logprobs(model, kernels_for("xla", "cpu"), [tokens], 40, tables=tables)
    gap = np.abs(actual - reference_logprobs(folder, tokens)[0]).max()
    print(f"{case}: the largest gap is {gap:.1e}")
    assert gap < 1e-3


@pytest.mark.parametrize("case", ["qwen3_5_moe", "qwen4_exp"])
def test_convert_keeps_the_mtp_head_and_the_ngram_table(converted, case, tmp_path):
    folder, file = converted[case]
    source = Checkpoint(file)
    options = EngineOptions(dtype="float32")
    model = abstract_model(source.read_json("config.json"), None, options, 1)
    convert_checkpoint(source, model, Store(str(tmp_path / "out")))
    places, has_drafter = (tmp_path / "out", file, folder), model.config.ngrams is None
    *models, expected = (load(place, has_drafter=has_drafter) for place in places)
    for one in models:
        assert_same_arrays(one, expected)
    embeddings = [
        [
            table.embed(range(3, 30), 0, 27)
            for table in ngram_tables(Checkpoint(p), model.config.ngrams)
        ]
        for p in places
    ]
    np.testing.assert_array_equal(embeddings[:2], embeddings[2:] * 2)


def test_an_mmproj_file_is_used_only_if_it_fits(converted, tmp_path, caplog):
    model, tower = (
        converted["qwen3_vl"][1].with_name(f"{n}tiny-F32.gguf") for n in ("", "mmproj-")
    )
    (tmp_path / "Q8_0").mkdir()
    shutil.copy(tower, tmp_path / "mmproj-F32.gguf")

    def sees(*place, **options):
        return "vision_config" in Checkpoint(*place, **options).read_json("config.json")

    assert sees(nested := shutil.copy(model, tmp_path / "Q8_0"))
    assert not sees(nested, text_only=True)
    assert not sees(shutil.copy(TINY, tmp_path))
    assert "mmproj-F32.gguf is not an mmproj file for tiny-Q4_K_M.gguf" in caplog.text
    with pytest.raises(CheckpointError, match="not an mmproj file for tiny"):
        sees(TINY, mmproj=str(tower))
    with pytest.raises(CheckpointError, match="is an mmproj file"):
        sees(tower)


def test_a_tower_that_is_damaged_or_of_another_family_is_passed_over(converted, tmp_path):
    folder, model = converted["qwen3_5"]
    other = converted["qwen3_vl"][1].with_name("mmproj-tiny-F32.gguf")
    assert read_header(other).value("clip.vision.projection_dim", int) == 72  # as this one's is
    shutil.copy(other, tmp_path / "mmproj-BF16.gguf")
    (tmp_path / "mmproj-F16.gguf").write_bytes(other.read_bytes()[:-100])
    convert([folder, tmp_path / "mmproj-Q8_0.gguf", "--mmproj", "--outtype", "q8_0"])
    checkpoint = Checkpoint(model := shutil.copy(model, tmp_path))
    quantized = {one.path.name for one in checkpoint.tensors.values() if one.block_type}
    assert quantized == {"mmproj-Q8_0.gguf"}
    assert load(model, quantize="int8").attention.query.formats[0].encoding == "int8"
