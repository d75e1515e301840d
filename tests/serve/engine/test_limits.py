import functools
import json
import re
from types import SimpleNamespace

import jax
import pytest

from callwright.kernels_pallas.registry import kernels_for
from callwright.model.config import Precision
from callwright.model.families import read_config
from callwright.model.transformer import Transformer
from callwright.serve.cli import main
from callwright.serve.cli import plan as plan_command
from callwright.serve.engine.runner.advice import check_fit
from callwright.serve.engine.runner.deployment import abstract_model
from callwright.serve.engine.runner.fit import fitted, limits_within
from callwright.serve.engine.runner.limits import (
    check_cache_dtype,
    check_weights_fit,
    plan_limits,
    report_cut_context,
)
from callwright.serve.options import EngineOptions
from callwright.serve.planning import plan as planning
from callwright.serve.planning.targets import CHIPS
from callwright.serve.startup_errors import StartupError

GIB = 2**30
TOKEN_BYTES = 32 * 2 * 2 * 128 * 2  # layers, keys and values, KV heads, head size, bfloat16
CONFIG = {
    "model_type": "qwen3",
    "vocab_size": 128,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 32,
    "num_attention_heads": 2,
    "max_position_embeddings": 100_000,
}


def plan(free=None, config=CONFIG, **options):
    model = Transformer(read_config(config), Precision.named("bfloat16", "none"))
    limits = plan_limits(model, kernels_for("xla", "gpu"), EngineOptions(**options), free)
    report_cut_context(limits, model.config, EngineOptions(**options))
    return limits


def test_an_accelerator_gives_most_of_its_free_memory_to_the_cache():
    assert 16 * GIB < plan(free=20 * GIB).cache_tokens * TOKEN_BYTES < 19 * GIB


def test_recurrent_state_comes_out_of_the_same_memory():
    hybrid, slot_bytes = CONFIG | {"model_type": "qwen3_5", "head_dim": 512}, 24 * 2 * 2**20
    limits = plan(free=12 * GIB, config=hybrid)
    assert 30 < limits.max_batch == limits.snapshot_count < 64
    assert (
        9 * GIB < limits.cache_tokens * TOKEN_BYTES + limits.state_slots * slot_bytes < 10.5 * GIB
    )
    assert plan(free=12 * GIB, config=hybrid, snapshot_mib=500).snapshot_count == 10


def test_a_cpu_takes_a_modest_cache_unless_the_context_needs_more():
    assert plan().cache_tokens == plan().max_context == GIB // TOKEN_BYTES
    assert plan(max_context=50_000).max_context == 50_000
    assert plan(max_context=64, max_batch=2).cache_tokens == 128


def test_weights_that_cannot_fit_are_refused():
    config = read_config(CONFIG | {"intermediate_size": 2**19, "hidden_size": 2**18})
    cpu = SimpleNamespace(platform="cpu", device_kind="cpu")
    with pytest.raises(StartupError, match=r"need 245\d\d\.\d GiB"):
        check_weights_fit(Transformer(config, Precision.named("bfloat16", "none")), [cpu])


def test_an_8_bit_cache_holds_twice_the_tokens():
    def tokens(cache):
        model = Transformer(read_config(CONFIG), Precision.named("bfloat16", "none", cache))
        return plan_limits(model, kernels_for("xla", "cpu"), EngineOptions(), None).cache_tokens

    assert tokens("fp8") == 2 * tokens("auto")


def test_an_8_bit_cache_is_refused_where_every_step_would_copy_it(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    options = EngineOptions(kv_cache_dtype="fp8")
    check_cache_dtype(options, "gpu")
    with pytest.raises(StartupError, match=r"needs jax 0\.12\.1"):
        check_cache_dtype(options, "tpu")


def test_a_context_beyond_the_cache_is_cut_with_a_warning(caplog):
    assert plan(max_context=4096, cache_tokens=512).max_context == 512
    assert "cut to that from 4096" in caplog.text


@pytest.mark.parametrize("options", [{"free": GIB // 2}, {"free": 9 * GIB, "cache_tokens": 10**6}])
def test_too_little_memory_is_explained(options):
    with pytest.raises(StartupError, match="--quantize"):
        plan(**options)


def test_a_model_that_does_not_fit_is_told_what_would(shared):
    values = json.loads((shared / "qwen" / "configs" / "Qwen3-30B-A3B.json").read_text())
    build = functools.partial(abstract_model, values, None, device_count=1)

    def check(chip, **options):
        own = EngineOptions(**options)
        check_fit(build(own), build, own, CHIPS[chip].memory, "gpu")

    check("rtx4090", quantize="int4")
    with pytest.raises(
        StartupError, match=r"56\.9 GiB.*fit with --quantize int4 \([^)]*\)\. --host"
    ):
        check("rtx4090")
    with pytest.raises(StartupError, match=r"int8 \(for a context of 40,960\) or .*int4.*fp8"):
        check("l40s")
    with pytest.raises(StartupError, match="more devices"):
        check("rtx4090", quantize="int4", max_loras=32, lora_expert_rank=16)


@pytest.mark.parametrize(
    ("name", "chip", "options", "host_layers", "context", "step_tokens"),
    [
        ("Qwen3.5-35B-A3B", "rtx4090", {}, 7, 32_768, 512),
        ("Qwen3.5-35B-A3B", "rtx4090", {"text_only": True}, 4, 32_768, 512),
        ("Qwen3.5-35B-A3B", "rtx5090", {}, 0, 131_072, 1024),
        ("Qwen3.5-35B-A3B", "l40s", {}, 0, 262_144, 2048),
        ("Qwen3-30B-A3B", "rtx4090", {}, 0, 24_576, 512),
    ],
)
def test_the_defaults_leave_4_bit_weights_a_useful_context(
    shared, name, chip, options, host_layers, context, step_tokens
):
    values = json.loads((shared / "qwen" / "configs" / f"{name}.json").read_text())
    own, memory = EngineOptions(quantize="int4", **options), CHIPS[chip].memory
    model = fitted(abstract_model(values, None, own, 1), own, memory, "gpu")
    limits = limits_within(model, kernels_for("xla", "gpu"), own, memory)
    assert (model.experts.host_layers, limits.step_tokens) == (host_layers, step_tokens)
    assert limits.max_context >= context
    assert limits.max_batch >= 4


def test_a_far_larger_model_goes_to_host_memory_only_if_that_is_asked_for(shared):
    path = shared / "qwen" / "configs" / "Qwen3.8-Flash-Next.DERIVED.json"
    build = functools.partial(abstract_model, json.loads(path.read_text()), None, device_count=1)

    def check(**options):
        own, room = EngineOptions(quantize="int4", **options), (CHIPS["rtx5090"].memory, "gpu")
        check_fit(fitted(build(own), own, *room), build, own, *room)

    with pytest.raises(StartupError, match="--host-expert-layers 35 would fit"):
        check()
    check(host_expert_layers=35)


@pytest.mark.parametrize(
    ("name", "target", "flags", "advice"),
    [
        ("Qwen3-30B-A3B", "rtx4090", "--quantize int8 --max-context 40960", "--host-expert-layers"),
        (
            "Qwen3-30B-A3B",
            "rtx4090",
            "--quantize int8 --cache-tokens 65536",
            "--host-expert-layers",
        ),
        ("Qwen3.5-27B", "rtx4090", "--quantize int4", "--text-only"),
        ("Qwen3.8-Flash-Next.DERIVED", "rtx5090", "", "--quantize int4 --host-expert-layers"),
    ],
)
def test_following_a_plans_advice_makes_it_fit(
    shared, capsys, monkeypatch, name, target, flags, advice
):
    monkeypatch.setattr(plan_command, "keep_off_the_hardware", lambda: None)
    monkeypatch.setattr(planning, "missing_compiler", lambda _: "none is wanted")

    def planned(more=""):
        path = shared / "qwen" / "configs" / f"{name}.json"
        main(["plan", str(path), f"--target={target}", "--json", *f"{flags} {more}".split()])
        return json.loads(capsys.readouterr().out)

    made = planned(re.search(rf"{advice}( \d+)?", planned()["reason"])[0])
    sizes = made["memory_per_chip"]
    assert made["fits"]
    assert sizes.pop("available") > sum(filter(None, sizes.values()))
