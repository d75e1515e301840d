"""Checkpoints that the first release wrote. They must open in every later one: never rewrite them.

Between them they hold every kind of array. `expected.npz` has what each model computed when it was
loaded from its source, before any conversion.
"""

from pathlib import Path

import jax
import numpy as np
import pytest

from callwright.kernels_pallas.registry import kernels_for
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.ngram_table import ngram_tables
from callwright.model.layers.vision import VisionTower, cut_patches
from tests.model.stepping import load, stepped_logprobs

FOLDER = Path(__file__).parents[2] / "data" / "format-1"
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


@pytest.mark.parametrize("name", ["flash-next-int4", "vl-fp8"])
def test_it_opens_whole(name):
    actual = computed(load(FOLDER / name), FOLDER / name)
    np.testing.assert_allclose(actual, np.load(FOLDER / "expected.npz")[name], atol=1e-3)
