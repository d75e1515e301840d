import mmap

import numpy as np
import pytest
import safetensors.numpy

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.ngram_table import ngram_tables
from callwright.model.errors import CheckpointError
from callwright.model.families import read_config
from callwright.serve.prompts import PromptBuilder
from tests.checkpoints import write_checkpoint
from tests.serve.families.checks import check_images, check_text, start

TABLE = "model.language_model.layers.2.ple.ple_embedding."


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), "qwen4_exp")


def tables_of(folder):
    checkpoint = Checkpoint(folder)
    return ngram_tables(checkpoint, read_config(checkpoint.read_json("config.json")).ngrams)


@pytest.mark.slow
def test_the_engine_matches_transformers_far_past_the_indexers_budget(folder, templates):
    check_text(engine := start(folder, cache_tokens=1024))
    template = templates("Qwen3-VL-Thinking")
    check_images(engine, PromptBuilder(engine.checkpoint, engine.options, chat_template=template))


def test_the_table_is_read_from_its_files_in_shards_or_whole(folder, tmp_path):
    whole = write_checkpoint(tmp_path, "qwen4_exp", save={"save_original_format": False})
    (sharded,), (single,) = tables_of(folder), tables_of(whole)
    assert [type(shard.base) for shard in sharded._shards + single._shards] == [mmap.mmap] * 5
    np.testing.assert_array_equal(sharded.embed(range(50), 1, 50), single.embed(range(50), 1, 50))


@pytest.mark.parametrize(
    ("name", "tensor"),
    [
        ("ngram_embedding.shard_1.weight", None),
        ("ngram_embedding.shard_1.weight", np.zeros((320, 7), np.float32)),
        ("layer_multipliers", None),
        ("stray", np.zeros(1, np.float32)),
    ],
)
def test_a_faulty_part_of_the_table_is_named(folder, tmp_path, name, tensor):
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    tensors.pop(TABLE + name, None)
    tensors |= {} if tensor is None else {TABLE + name: tensor}
    safetensors.numpy.save_file(tensors, tmp_path / "model.safetensors")
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    with pytest.raises(CheckpointError, match=name):
        tables_of(tmp_path)
