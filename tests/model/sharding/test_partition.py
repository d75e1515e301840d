"""What needs no second device. `tests/distributed` runs the meshes."""

import json

import numpy as np
import pytest

from callwright.model.config import Precision
from callwright.model.errors import MeshError
from callwright.model.families import read_config
from callwright.model.sharding.mesh import choose_partition
from callwright.model.sharding.parameters import bytes_per_device
from callwright.model.sharding.partition import Partition
from callwright.model.transformer import Transformer


@pytest.fixture
def config(shared):
    return lambda name: read_config(
        json.loads((shared / "qwen/configs" / f"{name}.json").read_text())
    )


@pytest.mark.parametrize(
    ("name", "devices", "given", "expected"),
    [
        ("Qwen3-30B-A3B", 8, {}, Partition(tensor=8)),
        ("Qwen3-30B-A3B", 3, {}, Partition(tensor=2)),
        ("Qwen3.5-35B-A3B", 64, {}, Partition(expert=4, tensor=16)),
        ("Qwen3-30B-A3B", 8, {"tensor": 2}, Partition(tensor=2)),
        ("Qwen3-30B-A3B", 8, {"expert": 4}, Partition(expert=4)),
        ("Qwen3-30B-A3B", 8, {"tensor": 2, "use_all": True}, Partition(expert=4, tensor=2)),
        ("Qwen3-30B-A3B", 8, {"expert": 2, "use_all": True}, Partition(expert=2, tensor=4)),
    ],
)
def test_the_mesh_that_is_chosen(config, name, devices, given, expected):
    assert choose_partition(config(name), devices, **given) == expected


@pytest.mark.parametrize(
    ("name", "given", "cause"),
    [
        ("Qwen3-30B-A3B", {"tensor": 3}, "32 attention heads"),
        ("Qwen3-30B-A3B", {"expert": 3}, "128 experts"),
        ("Qwen3-30B-A3B", {"tensor": 4, "expert": 2}, "takes 8 devices"),
        ("Qwen3.5-27B", {"tensor": 3}, "4 KV heads"),
        ("Qwen3.5-27B", {"expert": 2}, "no experts"),
    ],
)
def test_a_mesh_that_cannot_is_told_those_that_can(config, name, given, cause):
    with pytest.raises(MeshError, match=f"{cause}.*can: --tensor-parallel 4 --expert-parallel 1; "):
        choose_partition(config(name), 4, **given)


def test_experts_are_dealt_whole_where_they_can_be():
    experts, width = Partition(expert=2, tensor=2).experts(128, 768)
    assert (experts.local, width.local) == (32, 768)
    experts, width = Partition(expert=2, tensor=2).experts(6, 300)
    assert (experts.local, width.bands.held.tolist()) == (3, [[0, 1], [2, -1]])


def test_kv_heads_are_copied_to_the_devices_that_have_their_queries():
    partition = Partition(tensor=8)
    queries, keys = partition.heads(32).held, partition.heads(4).held
    np.testing.assert_array_equal(queries // 8, keys.repeat(4, 1))


def test_four_devices_hold_about_a_quarter_each(config):
    values = config("Qwen3.5-122B-A10B-FP8"), Precision.named("bfloat16", "int8")
    whole, part = (bytes_per_device(Transformer(*values, Partition(tensor=n))) for n in (1, 4))
    assert 0.25 < part / whole < 0.26
