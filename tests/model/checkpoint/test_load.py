import json
import math
import shutil
from types import SimpleNamespace

import jax
import numpy as np
import pytest
import safetensors.numpy
import torch

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.base import FloatTensor
from callwright.model.checkpoint.load import FORMATS
from callwright.model.config import Precision
from callwright.model.errors import CheckpointError
from callwright.model.families import read_config
from callwright.model.transformer import Transformer
from tests.checkpoints import edit_json, edit_tensors, write_checkpoint
from tests.model.stepping import load

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("original"))


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original, tmp_path / "copy")


def assert_same_weights(left, right, **tolerances):
    for ours, theirs in zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True):
        np.testing.assert_allclose(np.asarray(ours, float), np.asarray(theirs, float), **tolerances)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"model_type": "mamba"}, "unknown architecture.*'mamba'.*qwen3_moe"),
        ({"model_type": None}, "unknown architecture"),
        ({"hidden_size": None}, "hidden_size is missing"),
        ({"num_hidden_layers": "2"}, "num_hidden_layers is '2'"),
        ({"num_key_value_heads": 4}, "num_key_value_heads is 4"),
        ({"num_experts_per_tok": 7}, "num_experts_per_tok is 7"),
        ({"intermediate_size": 2**40}, "intermediate_size is.*at most"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"use_sliding_window": True}, "use_sliding_window"),
        ({"rope_scaling": {"rope_type": "llama3"}}, "rope_type is 'llama3'"),
        ({"moe_intermediate_size": 48}, r"gate_proj.weight has the shape \(40, 72\).*\(48, 72\)"),
        ({"num_hidden_layers": 1}, "unexpected tensors: model.layers.1"),
    ],
)
def test_a_bad_config_is_named(folder, changes, cause):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(CheckpointError, match=cause):
        load(folder)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lambda tensors: tensors.pop(EXPERT), f"lacks tensors: {EXPERT}"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "unexpected tensors: extra"),
        (lambda tensors: tensors.update({EXPERT: tensors[EXPERT].char()}), f"{EXPERT}.* is I8"),
    ],
)
def test_a_bad_tensor_is_named(folder, edit, cause):
    edit_tensors(folder, edit)
    with pytest.raises(CheckpointError, match=cause):
        load(folder)


@pytest.mark.parametrize("kept", [0, 5, 1000, -1])
def test_a_truncated_file_is_named(folder, kept):
    path = folder / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(CheckpointError, match=r"model\.safetensors is truncated"):
        load(folder)


@pytest.mark.parametrize("name", ["model.safetensors", "config.json"])
def test_a_missing_file_is_named(folder, name):
    (folder / name).unlink()
    with pytest.raises(CheckpointError, match=f"{name} is missing"):
        load(folder)


def test_a_missing_shard_is_named(tmp_path):
    write_checkpoint(tmp_path, save={"max_shard_size": "200KB"})
    shard = sorted(tmp_path.glob("*.safetensors"))[1]
    shard.unlink()
    with pytest.raises(CheckpointError, match=f"{shard.name} is missing"):
        load(tmp_path)


def test_an_index_left_over_from_shards_is_ignored(folder, original):
    (folder / "model.safetensors.index.json").write_text('{"weight_map": {"a": "gone"}}')
    assert Checkpoint(folder).tensors.keys() == Checkpoint(original).tensors.keys()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", "_orig_mod."),
        ("", "module.base_model.model."),
        ("model.", "model._orig_mod."),
        ("model.language_model.", "model.language_model.language_model.language_model."),
        ("model.language_model.", "language_model.model."),
        ("model.visual.", "model.language_model.visual."),
        ("lm_head.", "language_model.lm_head."),
        ("q_proj.", "q_proj.base_layer."),
    ],
)
def test_the_prefixes_that_training_tools_leave(tmp_path, multimodal, old, new):
    tensors = safetensors.numpy.load_file(multimodal / "model.safetensors")
    renamed = {name.replace(old, new, 1): tensor for name, tensor in tensors.items()}
    assert renamed.keys() != tensors.keys()
    safetensors.numpy.save_file(renamed, tmp_path / "model.safetensors")
    assert Checkpoint(tmp_path).tensors.keys() == tensors.keys()
    safetensors.numpy.save_file(renamed | tensors, tmp_path / "model.safetensors")
    with pytest.raises(CheckpointError, match="has both"):
        assert Checkpoint(tmp_path).tensors


@pytest.fixture(scope="module")
def multimodal(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("multimodal"), "qwen3_vl")


def test_a_path_that_is_not_a_folder_is_named(folder):
    with pytest.raises(CheckpointError, match="nowhere is not a folder"):
        Checkpoint(folder / "nowhere")
    with pytest.raises(CheckpointError, match="is a file"):
        Checkpoint(folder / "config.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_saved_on_windows_loads(folder, original, encoding):
    path = folder / "config.json"
    path.write_text(path.read_text(), encoding, newline="\r\n")
    assert load(folder).config == load(original).config


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_files_load(folder, original, dtype):
    edit_tensors(
        folder, lambda tensors: tensors.update({k: v.to(dtype) for k, v in tensors.items()})
    )
    assert_same_weights(load(folder), load(original), rtol=2**-8, atol=1e-7)


def test_a_new_format_only_has_to_yield_named_tensors(folder, original, monkeypatch):
    """This one keeps its tensors in a NumPy archive."""

    def named_tensors(checkpoint, is_wanted):
        with np.load(checkpoint.folder / "model.npz") as archive:
            for name in filter(is_wanted, archive):
                array = archive[name]
                yield name, FloatTensor(array.shape, lambda index=(), array=array: array[index])

    npz = SimpleNamespace(
        recognizes=lambda checkpoint: (checkpoint.folder / "model.npz").exists(),
        named_tensors=named_tensors,
    )
    monkeypatch.setattr("callwright.model.checkpoint.load.FORMATS", [npz, *FORMATS])
    np.savez(folder / "model.npz", **safetensors.numpy.load_file(folder / "model.safetensors"))
    (folder / "model.safetensors").unlink()
    assert_same_weights(load(folder, quantize="int4"), load(original, quantize="int4"), rtol=0)


def test_fused_and_separate_experts_quantize_alike(original, tmp_path):
    fused = write_checkpoint(tmp_path, save={"save_original_format": False})
    assert any(name.endswith("gate_up_proj") for name in Checkpoint(fused).tensors)
    assert EXPERT in Checkpoint(original).tensors
    assert_same_weights(load(fused, quantize="int4"), load(original, quantize="int4"), rtol=0)


@pytest.mark.parametrize("name", ["Qwen3-30B-A3B", "Qwen3-Coder-30B-A3B-Instruct"])
def test_real_configs_have_the_published_size_in_a_few_arrays(shared, name):
    config = read_config(json.loads((shared / "qwen" / "configs" / f"{name}.json").read_text()))
    leaves = jax.tree.leaves(Transformer(config, Precision.named("bfloat16", "none")))
    assert round(sum(math.prod(leaf.shape) for leaf in leaves) / 1e9, 1) == 30.5
    assert len(leaves) < 20
