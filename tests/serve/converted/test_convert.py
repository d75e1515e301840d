import json
import os
import shutil
import signal
import subprocess
import sys
from unittest import mock

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest

from callwright.model.checkpoint import weight_loader
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.orbax import save
from callwright.model.checkpoint.formats.orbax.keys import format_1_key
from callwright.model.checkpoint.ngram_table import ngram_tables
from callwright.model.checkpoint.storage import Store
from callwright.model.errors import CheckpointError
from callwright.model.sharding.parameters import parameters_of
from callwright.serve.engine import EngineOptions
from callwright.serve.engine.runner.deployment import abstract_model
from callwright.serve.prompts.template import template_sources
from tests.checkpoints import edit_json, random_tokens, write_checkpoint
from tests.model.quantized_checkpoints import FORMATS, SQUARE, is_projection, quantized_twins
from tests.model.stepping import load
from tests.serve.conftest import TEMPLATE
from tests.serve.converted.bucket import bucket_app
from tests.servers import COMMAND, WEATHER, client_for, launched, serving


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("original"), template=TEMPLATE)


def convert(folder, output, **options):
    source, options = Checkpoint(folder), EngineOptions(**{"dtype": "float32"} | options)
    model = abstract_model(source.read_json("config.json"), source.manifest, options, 1)
    save.convert(source, model, Store(output))
    return output


@pytest.fixture(scope="module")
def converted(original, tmp_path_factory):
    with mock.patch.object(save, "_PIECE_BYTES", 10_000):  # as if its arrays were large
        return convert(original, tmp_path_factory.mktemp("converted"), quantize="int4")


def assert_same_weights(left, right):
    for ours, theirs in zip(jax.tree.leaves(left), jax.tree.leaves(right), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_it_restores_to_the_bit_and_orbax_opens_it_too(original, converted):
    model = load(converted)
    assert_same_weights(model, load(original, quantize="int4"))
    arrays = ocp.PyTreeCheckpointer().restore(converted / "weights")
    assert max(map(len, arrays.values())) > 1
    arrays = {name: np.concatenate(pieces) for name, pieces in arrays.items()}
    expected = {format_1_key(path): one[...] for path, one in parameters_of(model).items()}
    assert arrays.keys() == expected.keys()
    assert_same_weights(arrays, expected)


def test_an_accelerators_way_of_loading_gives_the_same(original, converted, monkeypatch):
    expected = load(converted)
    monkeypatch.setattr(weight_loader, "_allocate", weight_loader._InDevice)
    assert_same_weights(load(converted), expected)
    assert_same_weights(load(original, quantize="int4"), expected)


def test_a_published_checkpoint_keeps_its_formats(tmp_path):
    def chosen(name):
        return is_projection(name) and ".layers.1." in name

    original = write_checkpoint(tmp_path / "in", **SQUARE, num_experts=2)
    quantized, _ = quantized_twins(original, tmp_path, *FORMATS["awq"](), chosen)
    assert_same_weights(load(convert(quantized, tmp_path / "out")), load(quantized))


def test_ngram_tables_come_along_even_through_a_second_convert(tmp_path):
    def embedded(folder):
        (table,) = ngram_tables(Checkpoint(folder), config.ngrams)
        return table.embed(random_tokens(30), 0, 30)

    original = write_checkpoint(tmp_path / "in", "qwen4_exp_text")
    config = load(original).config
    expected = embedded(original)
    convert(convert(original, tmp_path / "once"), tmp_path / "twice")
    for name in ("in", "once"):
        shutil.rmtree(tmp_path / name)
    np.testing.assert_array_equal(embedded(tmp_path / "twice"), expected)


def test_a_template_for_tools_comes_along(original, tmp_path):
    (named := shutil.copytree(original, tmp_path / "in") / "additional_chat_templates").mkdir()
    (named / "tool_use.jinja").write_text("With tools")
    restored = Checkpoint(convert(named.parent, tmp_path / "out"))
    assert template_sources(restored, None) == (TEMPLATE, "With tools")


def test_text_only_leaves_no_tower_to_ask_for(tmp_path):
    original = write_checkpoint(tmp_path / "in", "qwen3_vl_moe")
    assert load(convert(original, tmp_path / "out", text_only=True)).vision is None


def test_it_is_never_rounded_again(converted):
    assert_same_weights(load(converted, quantize="int4"), load(converted))
    with pytest.raises(CheckpointError, match=r"converted already \(int4\)"):
        load(converted, quantize="int8")


def test_nothing_that_is_there_is_touched(original, converted):
    before = contents(original) | contents(converted)
    for output, cause in (
        (converted, "holds a converted checkpoint"),
        (original, "is not empty"),
        (original / "config.json", "is a file"),
        ("ftp://models/tiny", "gs:// or s3://"),
    ):
        with pytest.raises(CheckpointError, match=cause):
            convert(original, output)
    assert contents(original) | contents(converted) == before


@pytest.mark.parametrize("last_file", ["config.json", "callwright.json"])
def test_a_failed_convert_clears_up(original, tmp_path, monkeypatch, last_file):
    def write(store, name, content, write=Store.write):
        if name == last_file and content:
            raise KeyboardInterrupt
        write(store, name, content)

    monkeypatch.setattr(Store, "write", write)
    with pytest.raises(KeyboardInterrupt):
        convert(original, tmp_path)
    assert list(tmp_path.iterdir()) == []


def test_a_killed_convert_does_not_look_whole_and_can_be_run_again(original, converted, tmp_path):
    killed_at_the_last_moment = (
        "import os, callwright.serve.cli as cli;"
        "from callwright.model.checkpoint.formats.orbax import manifest;"
        "manifest.Manifest.encode = lambda _: os.kill(os.getpid(), 9); cli.main()"
    )
    command = [sys.executable, "-c", killed_at_the_last_moment, "convert", original, tmp_path]
    assert subprocess.run(command).returncode == -signal.SIGKILL
    with pytest.raises(CheckpointError, match="incomplete"):
        Checkpoint(tmp_path)
    assert_same_weights(load(convert(original, tmp_path, quantize="int4")), load(converted))


def test_what_orbax_wrote_after_the_clearing_is_no_obstacle(original, tmp_path):
    (late := tmp_path / "weights.orbax-checkpoint-tmp").mkdir()
    (late / "chunk").write_bytes(b"late")
    assert load(convert(original, tmp_path)).config == load(original).config
    assert not late.exists()


def _largest_file(folder):
    return max(
        (path for path in contents(folder / "weights")), key=lambda path: path.stat().st_size
    )


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda out: edit_json(out / "callwright.json", format=3), "format 3.*Upgrade"),
        (lambda out: edit_json(out / "callwright.json", files=["../x"]), "damaged"),
        (lambda out: (out / "callwright.json").write_text("{"), "damaged"),
        (lambda out: (out / "callwright.json").unlink(), "callwright.json"),
        (lambda out: edit_json(out / "config.json", num_hidden_layers=3), "disagree"),
        (lambda out: edit_json(out / "config.json", hidden_size=80), "config.json implies"),
        (lambda out: shutil.rmtree(out / "weights"), "cannot restore"),
        (lambda out: _largest_file(out).unlink(), "cannot restore"),
        (lambda out: os.truncate(_largest_file(out), 5000), "cannot restore"),
    ],
)
def test_damage_is_named(converted, tmp_path, damage, cause):
    damage(copy := shutil.copytree(converted, tmp_path / "copy"))
    with pytest.raises(CheckpointError, match=cause):
        load(copy)


@pytest.mark.slow
def test_to_a_bucket_and_served_from_it(original, tmp_path):
    objects, refused = {}, ["tiny/tokenizer.json"]
    source = shutil.copytree(original, tmp_path / "source")
    with serving(bucket_app(objects, refused.__contains__)) as url:
        # With a token at hand, TensorStore does not look for credentials anywhere.
        environment = os.environ | {
            "TENSORSTORE_GCS_HTTP_URL": url,
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GCE_METADATA_ROOT": url.removeprefix("http://"),
            "XDG_CACHE_HOME": str(tmp_path / "cache"),
        }
        command = [COMMAND, "convert", source, "gs://models/tiny", "--quantize=int8"]
        failed = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert "error: cannot write tokenizer.json to gs://models/tiny" in failed.stderr
        assert (failed.returncode, objects) == (1, {})

        refused.clear()
        subprocess.run(command, env=environment, check=True)
        assert json.loads(objects["tiny/callwright.json"][0])["format"] == 1
        shutil.rmtree(source)
        flags = "--max-batch=1", "--step-tokens=2"
        with launched("gs://models/tiny", *flags, env=environment) as served:
            tool = json.loads(json.dumps(WEATHER).replace('"string"', '"boolean"'))
            reply = client_for(served).chat.completions.create(
                model="any",
                messages=[{"role": "user", "content": "Hello"}],
                tools=[tool],
                tool_choice="required",
                parallel_tool_calls=False,
            )
    assert reply.choices[0].message.tool_calls[0].function.name == "get_weather"
