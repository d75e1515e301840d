"""The benchmarks carry their own copy of two models' shapes, so that they run with no files."""

import json

import pytest

from benchmarks.kernels.shapes import QWEN3_30B, QWEN36_35B, model_of
from callwright.model.config import Precision
from callwright.model.families import read_config
from callwright.model.sharding.parameters import bytes_per_device
from callwright.model.transformer import Transformer
from callwright.model.workload import workload_of


def published(shared, name):
    values = json.loads((shared / "qwen" / "configs" / f"{name}.json").read_text())
    config = read_config(values.get("text_config", values))
    return Transformer(config, Precision.named("bfloat16", "fp8"))


@pytest.mark.parametrize(
    ("shapes", "name"), [(QWEN3_30B, "Qwen3-30B-A3B"), (QWEN36_35B, "Qwen3.6-35B-A3B-NVFP4")]
)
def test_the_kernels_are_timed_at_the_published_shapes(shared, shapes, name):
    workload = workload_of(published(shared, name))
    assert (workload.heads, workload.kv_heads, workload.head_size) == shapes.heads
    assert workload.delta_heads == shapes.delta_heads
    sides = {(weight.out_features, weight.in_features) for weight in workload.weights}
    assert {matrix.shape[1:] for matrix in shapes.matrices} <= sides


def test_whole_steps_are_timed_at_the_published_size(shared):
    real = published(shared, "Qwen3.6-35B-A3B-NVFP4")
    assert bytes_per_device(model_of(QWEN36_35B)) == bytes_per_device(real)
