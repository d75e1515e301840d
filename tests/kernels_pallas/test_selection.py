import dataclasses
import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import pytest

from benchmarks.kernels.shapes import TINY, model_of
from callwright.kernels_pallas import registry, selection
from callwright.kernels_pallas.checks import compare
from callwright.kernels_pallas.checks.workload import Workload
from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.kernels_pallas.registry import REFERENCES, Backend, KernelEntry, kernels_for
from callwright.kernels_pallas.selection import KernelError, select_kernels
from callwright.model.workload import workload_of
from callwright.serve.planning.compilers import stand_in_for
from callwright.serve.planning.targets import target_named
from tests.backends import kernels_under_test

WORKLOAD = Workload(
    [WeightFormat("int8").describe((2, 128, 128), jnp.bfloat16)], 2, 1, 64, jnp.bfloat16
)
CPU = SimpleNamespace(platform="cpu", device_kind="cpu")
T4 = SimpleNamespace(platform="gpu", device_kind="Tesla T4", compute_capability="7.5")
AMD = SimpleNamespace(platform="gpu", device_kind="AMD MI300X", compute_capability="gfx942")
TPU = SimpleNamespace(platform="tpu", device_kind="TPU v6 lite")


@pytest.fixture
def interpreted_tpu(request, monkeypatch):
    """Stands the interpreter in for a TPU. Returns a way to spoil the matmul's result."""
    if request.config.getoption("--accelerator"):
        pytest.skip("there is a real device to check")
    interpreted, fault = kernels_under_test("tpu", request.config), [lambda result: result]

    def load(operation, backend, *rest):
        kernel = registry.load_kernel(operation, backend, *rest)
        if kernel is None or backend == "xla":
            return kernel
        if operation == "paged_attention":
            return dataclasses.replace(kernel, run=interpreted.paged_attention.run)
        run = functools.partial(interpreted.grouped_matmul.run, **kernel.run.keywords)
        return dataclasses.replace(kernel, run=lambda *operands: fault[-1](run(*operands)))

    monkeypatch.setattr(selection, "load_kernel", load)
    return fault.append


@pytest.mark.parametrize("device", [CPU, T4, AMD])
def test_auto_says_why_it_takes_plain_jax(device):
    for entry in select_kernels("auto", WORKLOAD, device).report().values():
        assert entry["implementation"] == "xla"
        assert device.device_kind in entry["reason"]


@pytest.mark.parametrize(("choice", "device"), [("pallas", T4), ("pallas-mma", TPU)])
def test_pallas_is_refused_where_it_cannot_run(choice, device):
    with pytest.raises(KernelError, match=rf"capability 8\.0.*{device.device_kind}"):
        select_kernels(choice, WORKLOAD, device)


@pytest.mark.parametrize(
    ("name", "choice", "backend", "highest_tile", "has_8bit_prefill"),
    [
        ("a100", "auto", "pallas-mma", 128, False),
        ("l40s", "pallas", "pallas-mma", 64, True),
        ("rtx5090", "auto", "pallas-mma", 64, True),
        ("b200", "auto", "pallas-mma", 128, True),
        ("h100", "auto", "pallas-gpu", 128, True),
        ("h100", "pallas-mma", "pallas-mma", 128, True),
    ],
)
def test_a_gpu_gets_kernels_with_its_own_figures(
    request, name, choice, backend, highest_tile, has_8bit_prefill
):
    kernels_under_test("gpu", request.config)  # for its skip
    device, passes = stand_in_for(target_named(name)), compare.Checker("", lambda *_: None)
    fp8 = dataclasses.replace(WORKLOAD, weights=[WeightFormat("fp8").describe((2, 128, 128), None)])
    kernels = select_kernels(choice, fp8, device, passes)
    gpu = kernels.paged_attention.run.keywords["gpu"]
    assert gpu.multiprocessors == device.core_count
    assert gpu.uses_wgmma == (backend == "pallas-gpu")
    assert kernels.grouped_matmul.implementation == backend
    assert max(kernels.grouped_matmul.tile_rows) == highest_tile
    assert (kernels.prefill_matmul is not None) == has_8bit_prefill


def test_an_old_jax_is_named(monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 10, 2))
    assert "0.11.2" in select_kernels("auto", WORKLOAD, TPU).grouped_matmul.reason
    with pytest.raises(KernelError, match=r"needs jax 0\.12\.1"):
        select_kernels("interpret-gpu", WORKLOAD, CPU)


@pytest.mark.slow
def test_auto_takes_each_kernel_that_passes_its_check(interpreted_tpu):
    report = select_kernels("auto", WORKLOAD, TPU).report()
    assert {entry["implementation"] for entry in report.values()} == {"pallas-tpu"}

    interpreted_tpu(lambda result: result * 1.1)
    kernels = select_kernels("auto", WORKLOAD, TPU)
    assert kernels.paged_attention.implementation == "pallas-tpu"
    assert kernels.grouped_matmul.implementation == "xla"
    assert "off by" in kernels.grouped_matmul.reason


@pytest.mark.parametrize("fault", [lambda result: result * jnp.nan, lambda result: 1 / 0])
def test_pallas_does_not_fall_back(interpreted_tpu, fault):
    interpreted_tpu(fault)
    with pytest.raises(KernelError, match="failed its check"):
        select_kernels("pallas", WORKLOAD, TPU)


def test_a_fused_kernel_that_fails_falls_back_by_itself(request, monkeypatch, caplog):
    kernels_under_test("gpu", request.config)  # for its skip

    def check(operation, *_):
        if operation in ("moe", "paged_attention", "prefill_matmul"):
            raise KernelError("its result is off by a lot")

    monkeypatch.setattr(selection, "check_kernel", check)
    hopper = stand_in_for(target_named("h100"))
    kernels = select_kernels("auto", workload_of(model_of(TINY)), hopper)
    fallen = {k: v["reason"] for k, v in kernels.report().items() if v["implementation"] == "xla"}
    assert fallen.keys() == {"moe", "paged_attention", "gated_attention"}
    assert "needs the Pallas paged_attention" in fallen["gated_attention"]
    assert kernels.fused["moe"].run is REFERENCES.moe
    assert "Kernel moe falls back" in caplog.text
    assert kernels.prefill_matmul.run is kernels.grouped_matmul.run
    assert "failed its check" in kernels.prefill_matmul.reason


def test_a_new_back_end_needs_only_its_rows(monkeypatch):
    backend = Backend(hardware="a Turing GPU", runs_on=lambda device: device is T4)
    entry = KernelEntry("paged_attention", "turing", "paged_attention.reference.paged_attention")
    monkeypatch.setitem(registry.BACKENDS, "turing", backend)
    monkeypatch.setattr(registry, "KERNELS", (*registry.KERNELS, entry))
    checked = []
    checker = compare.Checker("passes on", lambda *case: checked.append(case))
    assert select_kernels("pallas", WORKLOAD, T4, checker).report() == {
        "grouped_matmul": {"implementation": "xla", "reason": "turing has no kernel for it"},
        "paged_attention": {"implementation": "turing", "reason": "passes on Tesla T4"},
    }
    assert checked


def test_this_device_gets_the_best_kernels_that_it_can_run():
    device = jax.devices()[0]
    expected = {"cpu": "xla", "tpu": "pallas-tpu"}.get(device.platform) or (
        "pallas-gpu" if device.compute_capability == "9.0" else "pallas-mma"
    )
    for entry in select_kernels("auto", WORKLOAD).report().values():
        assert entry["implementation"] == expected


def test_the_delta_rule_is_reported_only_for_a_model_that_has_it():
    hybrid = dataclasses.replace(WORKLOAD, delta_heads=(1, 2, 8, 8))
    assert "gated_delta" not in select_kernels("xla", WORKLOAD).report()
    assert "gated_delta" in select_kernels("xla", hybrid).report()


@pytest.mark.slow
def test_the_start_up_check_notices_a_state_that_is_not_stored():
    hybrid = dataclasses.replace(WORKLOAD, delta_heads=(1, 2, 8, 8))
    plain = kernels_for("xla", "cpu")
    compare.check_kernel("gated_delta", plain, plain, hybrid)
    rule = plain.gated_delta
    forgetful = dataclasses.replace(rule, run=lambda *given: (rule.run(*given)[0], given[1]))
    chosen = dataclasses.replace(plain, gated_delta=forgetful)
    with pytest.raises(KernelError, match="off by"):
        compare.check_kernel("gated_delta", chosen, plain, hybrid)
