"""What a step may cost on an H100. The compiler's counts are exact, so they are held."""

import functools
import json
import os
import re
import subprocess
import sys

import jax
import pytest

from benchmarks.kernels.programs import Program
from benchmarks.kernels.shapes import QWEN3_30B, QWEN36_35B, model_of
from benchmarks.kernels.spills import usages_of
from callwright.kernels_pallas.checks import compare
from callwright.kernels_pallas.registry import Operations
from callwright.model.sharding.parameters import bytes_per_device
from callwright.model.workload import workload_of
from callwright.serve.planning import plan
from callwright.serve.planning.compilers import compile_jitted, devices_of
from callwright.serve.planning.launches import counted
from tests.compile.conftest import compilable
from tests.compile.deployments import HYBRID, PLAIN, as_q4_k_m, described
from tests.compile.test_steps import assert_copies_nothing


def counts_of(config, streams, compile_one, tokens):
    target = compilable("h100")
    quantize = "none" if "gguf_types" in config else "fp8"
    model, kernels, limits = described(config, target, quantize=quantize, max_batch=streams)
    deployment = model, kernels, limits, model.partition.mesh(devices_of(target))
    compiled, counts = counted(functools.partial(compile_one, *deployment, tokens))
    print(counts)
    assert counts.host_round_trips == 0
    if compile_one is plan.compile_step:
        assert_copies_nothing(compiled, model, kernels, limits, tokens)
    return compiled, counts, deployment


# Of the two models at 1 and 32 streams, these have the fewest launches and the most.
@pytest.mark.slow
@pytest.mark.parametrize(("name", "streams", "launches"), [(HYBRID, 1, 325), (PLAIN, 32, 500)])
def test_a_decode_step(config, name, streams, launches):
    _, counts, (model, kernels, *_) = counts_of(config(name), streams, plan.compile_step, streams)
    assert counts.launches <= launches
    assert counts.graph_launches == 1
    # Each intermediate is written and read. What several blocks read again comes from the L2 cache.
    needed = plan.bytes_read_per_step(model, kernels, streams)
    print(f"It moves {(moved := 1 + 2 * counts.intermediate_bytes / needed):.3f} times its need")
    assert moved < 1.15


@pytest.mark.slow
@pytest.mark.parametrize(("name", "streams", "written"), [(HYBRID, 1, 25e9), (PLAIN, 32, 26.6e9)])
def test_a_prefill_step(config, name, streams, written):
    _, counts, _ = counts_of(config(name), streams, plan.compile_step, 2048)
    assert counts.launches <= 1500
    assert counts.intermediate_bytes <= written


@pytest.mark.slow
@pytest.mark.parametrize(("tokens", "launches"), [(1, 500), (2048, 1500)])
def test_a_q4_k_m_file_whose_types_differ_by_layer(config, tokens, launches):
    _, counts, (model, *_) = counts_of(as_q4_k_m(config(PLAIN)), 1, plan.compile_step, tokens)
    assert counts.launches <= launches
    assert bytes_per_device(model) < 1.3 * 18.56e9  # the size of Qwen's own file


@pytest.mark.slow
def test_the_sampler(config):
    compiled, counts, _ = counts_of(config(HYBRID), 1, plan.compile_sampler, 1)
    assert counts.launches <= 50
    assert not re.search(r"248320\][^=]* sort\(", compiled.as_text())


@pytest.mark.slow
def test_on_a_mesh_no_device_gets_the_whole_vocabulary(config):
    target = compilable("h100-2")
    model, kernels, limits = described(config(HYBRID), target, quantize="fp8", max_batch=4)
    mesh = model.partition.mesh(devices_of(target))
    text = plan.compile_sampler(model, kernels, limits, mesh, 4).as_text()
    assert "[4,124160]" in text
    assert not re.search(r"248320\]|,1940,128", text)


@pytest.mark.parametrize("target", ["h100"], indirect=True)
@pytest.mark.parametrize(
    ("shapes", "operation"),
    [*((QWEN36_35B, name) for name in Operations._fields), (QWEN3_30B, "gated_attention")],
    ids=lambda value: getattr(value, "name", value),
)
def test_a_fused_kernel_compiles_and_spills_nothing_in_decode(target, shapes, operation):
    def compile_only(kernel, _, operands):
        if any(one.shape[:1] == (256,) for one in jax.tree.leaves(operands)[:1]):
            target.compile(kernel, operands)
        else:
            usages = usages_of(target.device, Program(kernel, operands), may_be_known=True)
            spilled.extend(usage.spilled_bytes for usage in usages)

    spilled, workload, kernels = [], workload_of(model_of(shapes)), target.kernels
    compare.check_kernel(operation, kernels, kernels, workload, compare.Checker("", compile_only))
    assert set(spilled) == {0}


@pytest.mark.slow
@pytest.mark.parametrize("target", ["h100"], indirect=True)
def test_counts_agree_with_an_independent_reader_of_the_dump(target, shared, tmp_path, monkeypatch):
    def program(x):
        x = jax.lax.fori_loop(0, 5, lambda _, x: jax.lax.sort(x) * 2, x)
        x = jax.lax.cond(x[0] > 0, lambda: jax.lax.sort(x * x) + 1, lambda: x)
        return jax.lax.while_loop(lambda x: x.sum() < 9, lambda x: x + 1, x)

    monkeypatch.setitem(os.environ, "XLA_FLAGS", f"--xla_dump_to={tmp_path}")
    mesh = jax.sharding.Mesh([target.device], ("chip",))
    jitted = jax.jit(program, in_shardings=jax.NamedSharding(mesh, jax.P()))
    shape = jax.ShapeDtypeStruct((512,), "float32")
    _, ours = counted(functools.partial(compile_jitted, jitted, mesh, shape))
    reader = [sys.executable, shared / "kernels" / "count_launches.py", tmp_path, "--json"]
    (theirs,) = json.loads(
        subprocess.check_output([*reader, "--least-bytes=0", "--unknown-trips=1"])
    )
    assert ours.host_round_trips > 0
    for name in ("launches", "graph_launches", "host_round_trips"):
        assert getattr(ours, name) == theirs[name]
