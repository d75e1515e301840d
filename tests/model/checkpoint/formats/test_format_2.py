"""A checkpoint of format 2, converted from the tiny GGUF file. Never rewrite it.

It has high bits, minima, super scales, a codebook, and an MTP head in GGML's blocks.
"""

import json
from pathlib import Path

import numpy as np

from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.checkpoint.formats.orbax.manifest import MANIFEST, Manifest
from callwright.model.sharding.parameters import parameters_of
from tests.model.checkpoint.formats.test_format_1 import FOLDER as FORMAT_1
from tests.model.checkpoint.formats.test_format_1 import computed
from tests.model.gguf_files import TINY
from tests.model.stepping import load

FOLDER = Path(__file__).parents[3] / "data" / "format-2"


def test_it_opens_whole():
    model, source = (load(one, has_drafter=True) for one in (FOLDER / "hybrid-moe-gguf", TINY))
    np.testing.assert_allclose(
        computed(model, FOLDER / "hybrid-moe-gguf"), np.load(FOLDER / "expected.npy"), atol=1e-3
    )
    ours, theirs = parameters_of(model), parameters_of(source)
    assert {"high_bits", "minima", "super_scales", "super_minima"} < {
        p.split(".")[-1] for p in ours
    }
    assert ours.keys() == theirs.keys()
    for path, parameter in ours.items():
        np.testing.assert_array_equal(parameter[...], theirs[path][...], err_msg=path)


def test_what_format_1_can_hold_is_still_written_as_format_1():
    for path in FORMAT_1.glob(f"*/{MANIFEST}"):
        manifest = Manifest.decode(path.read_bytes(), "")
        assert json.loads(manifest.encode()) == json.loads(path.read_bytes())
    newer = Manifest("id", {"head": [WeightFormat("int6", (1, 16))]}, [], [])
    assert json.loads(newer.encode())["format"] == 2
