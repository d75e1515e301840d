"""Checkpoints that the first release wrote. They must open in every later one: never rewrite them.

Between them they hold every kind of array. `expected.npz` has what each model computed when it was
loaded from its source, before any conversion. `keys.txt` lists the keys that the first release
gave their arrays.
"""

import dataclasses
from pathlib import Path

import jax
import numpy as np
import pytest

from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.kernels_pallas.registry import kernels_for
from callwright.model.batch import Batch, Step
from callwright.model.cache.layout import empty_cache
from callwright.model.checkpoint.files import Checkpoint, read_json
from callwright.model.checkpoint.formats.orbax.keys import format_1_key
from callwright.model.checkpoint.ngram_table import ngram_tables
from callwright.model.config import Precision
from callwright.model.families import read_config
from callwright.model.layers.vision import VisionTower, cut_patches
from callwright.model.sharding.parameters import parameters_of
from callwright.model.transformer import Transformer
from tests.model.stepping import load, stepped_logprobs

FOLDER = Path(__file__).parents[3] / "data" / "format-1"
TOKENS = list(range(3, 27))


def computed(model, folder):
    tables = ngram_tables(Checkpoint(folder), model.config.ngrams)
    (logprobs,) = stepped_logprobs(model, kernels_for("xla", "cpu"), [TOKENS], 24, tables=tables)
    results = [logprobs[:, ::10].ravel()]
    if vision := model.config.vision:
        pixels = np.sin(np.arange(192, dtype=np.float32)).reshape(8, 8, 3)
        features = jax.jit(VisionTower.__call__)(model.vision, cut_patches(pixels, vision, 4))
        results.append(features.ravel())
    return np.concatenate(results)


def assert_as_released(actual, name):
    expected = np.load(FOLDER / "expected.npz")[name]
    print(f"{name}: largest gap {np.abs(actual - expected).max():.1e}")
    np.testing.assert_allclose(actual, expected, atol=1e-3)


@pytest.mark.parametrize("name", ["flash-next-int4", "vl-fp8"])
def test_it_opens_whole(name):
    actual = computed(load(FOLDER / name), FOLDER / name)
    assert_as_released(actual, name)


def test_a_hybrid_moe_at_int4_opens_with_its_mtp_head():
    model = load(FOLDER / "hybrid-moe-int4", quantize="int4", has_drafter=True)
    assert model.experts.down.formats[0].encoding == "int4"
    kernels, count = kernels_for("xla", "cpu"), len(TOKENS)
    rows, pages = np.zeros(count, np.int32), -(-count // kernels.paged_attention.page_size)
    layout = TokenLayout(rows, np.arange(count), np.arange(pages)[None])
    states = StateLayout(rows, np.array([0]), np.array([count]))

    @jax.jit
    def logprobs(model, batch):
        hidden, cache = model(batch, empty_cache(model, kernels, pages, 1), kernels)
        step = Step.of(batch, batch.layout.positions, model.config.rotary, kernels)
        ahead, _ = model.drafter(
            step.own(hidden), model.embed(step.batch.tokens + 1), cache.drafter, step
        )
        logits = (model.own_logits(one, kernels) for one in (hidden, ahead))
        return [jax.nn.log_softmax(one)[:, : model.config.vocabulary_size : 10] for one in logits]

    actual = np.ravel(logprobs(model, Batch(np.array(TOKENS), layout, None, states)))
    assert_as_released(actual, "hybrid-moe-int4")


def test_no_key_has_changed():
    keys = set()
    for path in FOLDER.glob("*/config.json"):
        config = dataclasses.replace(read_config(read_json(path)), attention_bias=True)
        paths = parameters_of(Transformer(config, Precision.named("float32", "int4")))
        own = set(map(format_1_key, paths))
        assert len(own) == len(paths)
        keys |= own
    assert sorted(keys) == (FOLDER / "keys.txt").read_text().split()
