"""The real configs and the real list of tensors, with no weights."""

import dataclasses
import json
import math

import pytest
import torch
import transformers

from callwright.model.checkpoint.matching import map_tensors
from callwright.model.checkpoint.weight_mapping import weight_mappings
from callwright.model.config import Precision
from callwright.model.errors import CheckpointError
from callwright.model.families import read_config
from callwright.model.transformer import Transformer

# In billions, as the models' names round them. Flash-Next's leaves out its n-gram table.
NOMINAL = {
    "Qwen3-30B-A3B": 30,
    "Qwen3-Coder-30B-A3B-Instruct": 30,
    "Qwen3-VL-30B-A3B-Instruct": 30,
    "Qwen3.5-27B": 27,
    "Qwen3.5-35B-A3B": 35,
    "Qwen3.8-Flash-Next.DERIVED": 125,
}


@pytest.fixture(scope="module")
def configs(shared):
    every = {
        p.stem: json.loads(p.read_text()) for p in (shared / "qwen" / "configs").glob("*.json")
    }
    return {name: one for name, one in every.items() if "FP" not in name}


def build(values, **changes):
    config = dataclasses.replace(read_config(values), **changes)
    return Transformer(config, Precision.named("bfloat16", "none"))


@pytest.fixture(scope="module")
def real_shapes(shared):
    shapes = {}
    for line in (shared / "qwen" / "tensors" / "Qwen3.6-35B-A3B.txt").read_text().splitlines():
        if not line.startswith("#"):
            pattern, count, _, shape = line.split("\t")
            kinds = {"10": range(3, 40, 4), "30": [n for n in range(40) if n % 4 != 3]}
            for layer in kinds.get(count, range(int(count))):
                shapes[pattern.replace(".N.", f".{layer}.")] = tuple(json.loads(shape))
    return shapes


@pytest.mark.parametrize("name", NOMINAL)
def test_a_config_builds_with_the_parameters_that_transformers_gives_it(configs, name):
    assert configs.keys() == NOMINAL.keys()
    model, values = build(configs[name]), dict(configs[name])
    count = sum(math.prod(target.shape) for _, target in weight_mappings(model, fused_experts=True))
    assert NOMINAL[name] - 0.5 < count / 1e9 < NOMINAL[name] + 1.5

    if ngrams := model.config.ngrams:
        count += sum(ngrams.table_rows) * ngrams.size // ngrams.heads
        values = dict(values["text_config"])
    config = transformers.AutoConfig.for_model(values.pop("model_type"), **values)
    auto = (
        transformers.AutoModelForImageTextToText
        if model.vision
        else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        assert count == auto.from_config(config).num_parameters()
    print(f"{name}: {count:,}")


@pytest.mark.parametrize("name", NOMINAL)
def test_whole_numbers_may_be_written_with_a_point(configs, name):
    with_points = json.loads(json.dumps(configs[name]), parse_int=float)
    assert repr(read_config(with_points)) == repr(read_config(configs[name]))


def test_every_tensor_of_the_real_35b_is_loaded_but_its_drafting_head(configs, real_shapes):
    values = configs["Qwen3.5-35B-A3B"]  # 3.6 has the same shape
    assert len(real_shapes) == 1045
    unused = real_shapes.keys() - map_tensors(build(values), real_shapes).keys()
    assert unused == {name for name in real_shapes if name.startswith("mtp.")}
    unused = real_shapes.keys() - map_tensors(build(values, vision=None), real_shapes).keys()
    assert unused == {name for name in real_shapes if name.startswith(("mtp.", "model.visual."))}


def test_the_drafter_takes_the_rest(configs, real_shapes):
    drafter = build(configs["Qwen3.5-35B-A3B"], has_drafter=True).drafter
    assert map_tensors(drafter, real_shapes).keys() == {
        name for name in real_shapes if name.startswith("mtp.")
    }


@pytest.mark.parametrize(
    ("name", "shape", "fault"),
    [
        ("layers.4.linear_attn.A_log", None, "lacks"),
        ("layers.4.linear_attn.conv1d.weight", (8192, 4), "has the shape"),
        ("layers.3.linear_attn.A_log", (32,), "unexpected"),
        ("layers.3.mlp.experts.down_proj", (256, 512, 2048), "has the shape"),
    ],
)
def test_a_faulty_tensor_is_named(configs, real_shapes, name, shape, fault):
    shapes = {k: v for k, v in (real_shapes | {f"model.language_model.{name}": shape}).items() if v}
    with pytest.raises(CheckpointError, match=name) as raised:
        map_tensors(build(configs["Qwen3.5-35B-A3B"]), shapes)
    assert fault in str(raised.value)
