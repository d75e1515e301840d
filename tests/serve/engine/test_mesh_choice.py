"""When data-parallel attention is the default, for the real models."""

import functools
import json

import pytest

from callwright.model.sharding.partition import Partition
from callwright.serve.engine import EngineOptions
from callwright.serve.engine.runner.deployment import abstract_model
from callwright.serve.engine.runner.fit import mesh_choices, with_best_mesh
from callwright.serve.planning.plan import mesh_plan
from callwright.serve.planning.targets import target_named

HYBRID, LARGE = "Qwen3.5-35B-A3B", "Qwen3.5-122B-A10B-FP8"


@pytest.fixture
def builder(shared):
    def for_model(name, target):
        values = json.loads((shared / f"qwen/configs/{name}.json").read_text())
        return functools.partial(abstract_model, values, None, device_count=target.count)

    return for_model


@pytest.mark.parametrize(
    ("name", "target", "options", "expected"),
    [
        (HYBRID, "h100-8", {}, Partition(4, 2, True)),
        (LARGE, "h100-8", {}, Partition(4, 2, True)),
        (HYBRID, "h100-2", {}, Partition(1, 2)),
        (HYBRID, "h100-8", {"data_parallel_attention": "off"}, Partition(1, 8)),
        (HYBRID, "h100-8", {"tensor_parallel": 8}, Partition(1, 8)),
        (HYBRID, "h100-8", {"tensor_parallel": 2}, Partition(1, 2)),  # it takes no more devices
        (HYBRID, "h100-8", {"max_batch": 6}, Partition(1, 8)),
        (HYBRID, "h100-8", {"max_context": 32768}, Partition(1, 8)),  # a full batch fits already
        (HYBRID, "h100-8", {"cache_tokens": 1 << 20}, Partition(1, 8)),
        ("Qwen3.5-27B", "h100-8", {}, Partition(1, 8)),
    ],
)
def test_the_default_mesh(builder, name, target, options, expected):
    build, options = builder(name, target := target_named(target)), EngineOptions(**options)
    model = with_best_mesh(build(options), build, options, target.chip.memory, "gpu")
    assert model.partition == expected


def test_what_plan_compares(builder):
    target, options = target_named("h100-8"), EngineOptions()
    models = mesh_choices(builder(HYBRID, target), options)
    before, after = (mesh_plan(model, options, target) for model in models)
    assert after.cache_tokens > 2.5 * before.cache_tokens
    # 40 layers, vectors of 2,048 two-byte numbers, and 256 four-byte router logits.
    assert before.bytes_exchanged_per_token == 40 * 2 * 14 * 4096
    assert after.bytes_exchanged_per_token == 40 * ((2 + 6 + 6 + 2) * 4096 + 6 * 1024)
