"""The engine's whole steps, for the real models."""

import functools
import math
import re

import jax
import pytest

from callwright.model.cache.layout import empty_cache
from callwright.model.sharding.parameters import local_part
from callwright.serve.engine import EngineOptions
from callwright.serve.engine.runner.deployment import abstract_model
from callwright.serve.engine.runner.limits import step_reserve
from callwright.serve.engine.runner.programs import ModelPrograms
from callwright.serve.engine.sampler.programs import SamplerPrograms
from callwright.serve.engine.scheduler.host_cache import TRANSFER_BYTES
from callwright.serve.planning import plan
from callwright.serve.planning.compilers import compile_jitted, devices_of
from callwright.serve.planning.launches import counted
from tests.compile.conftest import compilable
from tests.compile.deployments import FLASH_NEXT, HYBRID, PLAIN, described, draft_step

PALLAS_CALL = r'custom_call_target="(tpu_custom_call|mosaic_gpu)'


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def assert_copies_nothing(compiled, model, kernels, limits, tokens):
    """By the shapes in the program, and by its memory, which no reshaping could hide."""
    for linear in (model.experts.gate_up, model.experts.down):
        weight = linear.stacks[-1].local_weight
        sides = f"{weight.out_features},{weight.in_features}"
        for counts in re.findall(rf"(?:f32|bf16)\[([\d,]+),{sides}\]", compiled.as_text()):
            assert math.prod(map(int, counts.split(","))) < linear.experts.local / 2
    cache = jax.eval_shape(
        lambda: empty_cache(model, kernels, limits.page_count, limits.state_slots)
    )
    for part in jax.tree.leaves(cache):
        shape = ",".join(map(str, part.shape))
        assert not re.search(rf"\[{shape}\]\S* (copy|transpose)\(", compiled.as_text())
    arrays = [cache.attention.keys, *([cache.recurrent.delta] if cache.recurrent else [])]
    least_copy = min(one.size * one.dtype.itemsize for one in arrays)
    values = local_part(model.experts.gate_up.stacks[-1].values)
    one_layer_widened = 2 * math.prod(values.shape[1:])
    temporary = compiled.memory_analysis().temp_size_in_bytes
    print(f"{tokens} tokens: {temporary >> 20} MiB; a cache array is {least_copy >> 20}")
    assert temporary < min(
        least_copy, step_reserve(model, tokens) if tokens > 64 else one_layer_widened
    )


@pytest.mark.parametrize(
    ("name", "quantize", "target_name"),
    [
        slow(PLAIN, "int8", "v6e-4"),
        slow(HYBRID, "int4", "v6e-1"),
    ],
)
def test_a_planned_deployment(monkeypatch, config, name, quantize, target_name):
    def checked(model, kernels, limits, mesh, tokens, compile_step=plan.compile_step, **options):
        compiled = compile_step(model, kernels, limits, mesh, tokens, **options)
        assert re.search(PALLAS_CALL, compiled.as_text())
        assert_copies_nothing(compiled, model, kernels, limits, tokens)
        return compiled

    monkeypatch.setattr(plan, "compile_step", checked)
    target, options = compilable(target_name), EngineOptions(quantize=quantize, max_context=32768)
    made = plan.make_plan(
        abstract_model(config(name), None, options, target.count), options, target
    )
    print(made)
    assert (made.fits, made.tensor_parallel) == (True, target.count)
    assert {one["implementation"] for one in made.kernels.values()} == {
        f"pallas-{target.chip.platform}"
    }
    assert made.memory_per_chip.prefill_step > made.memory_per_chip.decode_step > 0


@pytest.mark.parametrize(
    ("name", "target_name", "tokens", "options"),
    [
        slow(HYBRID, "v5e-4", 1, {"quantize": "int4", "kv_cache_dtype": "fp8"}),
        (PLAIN, "h100-2", 1, {"quantize": "int4", "kv_cache_dtype": "fp8"}),
        ("Qwen3-30B-A3B-FP8", "v6e-4", 1, {"expert_parallel": 2, "tensor_parallel": 2}),
        slow(FLASH_NEXT, "h100-4", 2048, {"quantize": "int4", "max_context": 32768}),
        slow(FLASH_NEXT, "v6e-8", 1, {"quantize": "int8"}),
        (PLAIN, "v6e-1", 1, {"quantize": "int4", "kernels": "xla"}),
        (PLAIN, "h100", 1, {"quantize": "int4", "kernels": "xla"}),
        slow(PLAIN, "v5e-4", 2048, {"quantize": "int8", "kernels": "xla"}),
        slow(PLAIN, "h100", 2048, {"quantize": "int8", "kernels": "xla"}),
    ],
)
def test_another_step(config, name, target_name, tokens, options):
    target = compilable(target_name)
    model, kernels, limits = described(config(name), target, **options)
    mesh = model.partition.mesh(devices_of(target))
    compiled = plan.compile_step(model, kernels, limits, mesh, tokens)
    assert_copies_nothing(compiled, model, kernels, limits, tokens)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "tokens"), [(HYBRID, 2048), ("Qwen3.5-122B-A10B-FP8", 4)])
def test_data_parallel_attention(config, name, tokens):
    target = compilable("h100-8")
    model, kernels, limits = described(
        config(name), target, quantize="fp8", data_parallel_attention="on"
    )
    mesh = model.partition.mesh(devices_of(target))
    compiled = plan.compile_step(model, kernels, limits, mesh, tokens)
    assert (limits.ranks, "all-to-all" in compiled.as_text()) == (4, True)
    assert re.search(PALLAS_CALL, compiled.as_text())
    assert_copies_nothing(compiled, model, kernels, limits, tokens)


@pytest.mark.slow
def test_moving_cache_entries_copies_no_cache(config):
    target = compilable("h100-4")
    model, kernels, limits = described(config(HYBRID), target, data_parallel_attention="on")
    programs = ModelPrograms(
        model, kernels, limits, mesh := model.partition.mesh(devices_of(target))
    )
    cache, one = jax.eval_shape(programs.empty_state)[0], jax.ShapeDtypeStruct((), "int32")
    for kind, count in ("page", 16), ("snapshot", 1):
        (copy, read, write), indices = (
            programs.entries[kind],
            jax.ShapeDtypeStruct((count,), "int32"),
        )
        batch = jax.eval_shape(read, cache, indices)
        for program, *rest in (copy, one, one, one), (read, indices), (write, one, indices, batch):
            usage = compile_jitted(program, mesh, cache, *rest).memory_analysis()
            added = (
                usage.temp_size_in_bytes + usage.output_size_in_bytes - usage.alias_size_in_bytes
            )
            assert added < 2 * TRANSFER_BYTES


@pytest.mark.slow
@pytest.mark.parametrize("target_name", ["v6e-1", "h100"])
def test_the_draft_step(config, target_name):
    target = compilable(target_name)
    model, kernels, limits = described(config(HYBRID), target, quantize="int4", speculate="mtp")
    mesh = model.partition.mesh(devices_of(target))
    step, operands = draft_step(model, kernels, limits, mesh, 1)
    compiling = functools.partial(compile_jitted, step, mesh, *operands)
    if target.chip.platform == "gpu":
        compiled, counts = counted(compiling)
        assert (counts.graph_launches, counts.host_round_trips) == (1, 0)
    else:
        compiled = compiling()
    assert re.search(PALLAS_CALL, compiled.as_text())
    assert_copies_nothing(compiled, model, kernels, limits, 1)
    own_keys = operands[1].drafter.keys
    assert compiled.memory_analysis().temp_size_in_bytes < own_keys.size * own_keys.dtype.itemsize


@pytest.mark.slow
def test_the_sampler_fits_beside_the_forward_pass(target):
    mesh, size = jax.sharding.Mesh([target.device], ("chip",)), 151936
    programs = SamplerPrograms(64, size, size, jax.NamedSharding(mesh, jax.P()))
    compiled = compile_jitted(programs.sample, mesh, *programs.sample_operands(64))
    assert compiled.memory_analysis().temp_size_in_bytes < 3 << 28
