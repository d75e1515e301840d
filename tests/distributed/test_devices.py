import functools
import shutil

import jax
import numpy as np
import pytest

from callwright.kernels_pallas.registry import kernels_for
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.orbax.save import convert
from callwright.model.checkpoint.storage import Store
from callwright.model.sharding.parameters import bytes_per_device
from callwright.model.sharding.partition import Partition
from callwright.serve.engine import EngineOptions
from callwright.serve.engine.runner.deployment import abstract_model
from callwright.serve.prompts import PromptBuilder
from tests.checkpoints import random_tokens, reference_model, write_checkpoint
from tests.engines import start_engine
from tests.model.gguf_files import TINY
from tests.model.quantized_checkpoints import FORMATS, SQUARE, is_projection, quantized_twins
from tests.model.stepping import load, stepped_logprobs
from tests.serve.families import checks
from tests.serve.families.mtp import add_head, check_drafts
from tests.serve.speculation import check_async_scheduling

PROMPTS = [random_tokens(100, 1), random_tokens(1), random_tokens(37, 2)]


@pytest.fixture(autouse=True)
def four_devices(monkeypatch):
    """Most meshes need no more, and each device costs time."""
    devices = jax.devices()[:4]
    monkeypatch.setattr(jax, "devices", lambda *_: devices)
    monkeypatch.setattr(jax, "device_count", lambda: 4)


def start(folder, buckets=(4, 80), **options):
    return start_engine(folder, EngineOptions(**checks.OPTIONS | options), buckets)


def scores(engine):
    """Of a mixed batch, and then of a prompt that hits the prefix cache."""
    outputs = engine.generate([checks.request(one, prompt_logprobs=True) for one in PROMPTS])
    outputs += engine.generate([checks.request([*PROMPTS[0], 5])])
    assert outputs[-1].cached_tokens >= 64
    return np.array([one.logprob for own in outputs for one in (*own.prompt_scores, *own.tokens)])


@functools.cache
def on_one_device(folder, **options):
    return scores(start(folder, tensor_parallel=1, **options))


@pytest.mark.parametrize(
    ("name", "mesh"),
    [
        ("plain", {"tensor_parallel": 2, "expert_parallel": 2}),
        ("hybrid", {}),
        ("hybrid", {"expert_parallel": 4}),
    ],
)
def test_a_mesh_matches_one_device(checkpoints, name, mesh):
    engine = start(checkpoints[name], **mesh)
    model = engine.deployment.model
    assert model.partition.device_count == 4
    gap = np.abs(scores(engine) - on_one_device(checkpoints[name])).max()
    print(f"{name} on {model.partition}: the largest gap is {gap:.1e}")
    assert gap < 1e-3
    check_async_scheduling(engine, [checks.request(PROMPTS[2], max_tokens=20)])
    for device in jax.devices():
        held = (one for array in jax.tree.leaves(model) for one in array.addressable_shards)
        assert sum(one.data.nbytes for one in held if one.device == device) == bytes_per_device(
            model
        )
    assert bytes_per_device(model) < 0.45 * bytes_per_device(load(checkpoints[name]))


def test_pallas_kernels_run_on_each_devices_part(checkpoints):
    engine = start(checkpoints["hybrid"], [8], kernels="interpret", step_tokens=8)
    asked = checks.request(random_tokens(7), max_tokens=2)
    reference = reference_model(checkpoints["hybrid"])
    assert checks.largest_gap(reference, asked, engine.generate([asked])[0]) < 1e-3


def test_a_gguf_file_on_a_mesh():
    engine = start(TINY, [80])
    assert engine.deployment.model.partition.device_count == 4
    asked = checks.request(PROMPTS[2], prompt_logprobs=True, max_tokens=0)
    (output,) = engine.generate([asked])
    (expected,) = stepped_logprobs(load(TINY), kernels_for("xla", "cpu"), PROMPTS[2:], 37)
    gaps = (
        one.logprob - row[one.token]
        for one, row in zip(output.prompt_scores, expected, strict=False)
    )
    assert max(map(abs, gaps)) < 1e-3


def test_the_drafter_on_a_mesh(tmp_path):
    references = add_head(write_checkpoint(tmp_path, "qwen3_5_moe"))
    engine = checks.start(tmp_path, speculate="mtp", text_only=True, cache_tokens=1024)
    assert engine.deployment.model.partition.device_count == 4
    check_drafts(engine, *references)


def test_flash_next_on_a_mesh(tmp_path):
    kinds = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    folder = write_checkpoint(tmp_path, "qwen4_exp_text", **kinds, ple_layer_ids=[1])
    engine, asked = start(folder, [80]), checks.request(PROMPTS[0], prompt_logprobs=True)
    assert engine.deployment.model.partition == Partition(expert=2, tensor=2)
    assert checks.largest_gap(reference_model(folder), asked, engine.generate([asked])[0]) < 1e-3


def test_images_on_a_mesh(tmp_path, templates):
    template = templates("Qwen3-VL-Instruct").read_text()
    engine = start(write_checkpoint(tmp_path, "qwen3_vl_moe", template=template), [80])
    checks.check_images(engine, PromptBuilder(engine.checkpoint, engine.options))


@pytest.mark.parametrize("name", ["awq", "block fp8"])
def test_a_published_checkpoint_is_cut_through_no_scale_block(tmp_path, name):
    def chosen(tensor):
        return is_projection(tensor) and ".layers.0.mlp" not in tensor

    original = write_checkpoint(tmp_path / "in", **SQUARE)
    quantized, exact = quantized_twins(original, tmp_path, *FORMATS[name](), chosen)
    engine, asked = start(quantized, [80]), checks.request(PROMPTS[2], prompt_logprobs=True)
    assert engine.deployment.model.partition == Partition(tensor=4)
    assert checks.largest_gap(reference_model(exact), asked, engine.generate([asked])[0]) < 1e-3


@pytest.mark.parametrize("name", ["plain", "hybrid"])
def test_a_converted_checkpoint_restores_onto_any_mesh(checkpoints, tmp_path, name):
    source = Checkpoint(shutil.copytree(checkpoints[name], tmp_path / "in"))
    options = EngineOptions(dtype="float32", quantize="int4")
    convert(
        source,
        abstract_model(source.read_json("config.json"), None, options, 1),
        Store(tmp_path / "out"),
    )
    for partition in (Partition(tensor=4), Partition(expert=2, tensor=2)):
        restored = load(tmp_path / "out", partition=partition)
        loaded = load(source.folder, quantize="int4", partition=partition)
        for ours, theirs in zip(*map(jax.tree.leaves, (restored, loaded)), strict=True):
            assert ours.sharding == theirs.sharding
            np.testing.assert_array_equal(ours, theirs)


@pytest.mark.parametrize("quantize", ["int8", "int4"])
def test_rounded_weights_match_one_device(checkpoints, quantize):
    folder, options = checkpoints["plain"], {"quantize": quantize, "buckets": (80,)}
    assert np.abs(scores(start(folder, **options)) - on_one_device(folder, **options)).max() < 1e-3
