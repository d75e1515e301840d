"""Data-parallel attention, on eight devices: four ranks of two."""

import numpy as np
import pytest

from callwright.kernels_pallas.common.weight import round_up
from callwright.kernels_pallas.registry import Kernels
from callwright.model.errors import MeshError
from callwright.model.sharding.partition import Partition
from callwright.serve.engine import EngineOptions, StartupError, Steering
from callwright.serve.prompts import PromptBuilder
from tests.checkpoints import random_tokens, reference_model, write_checkpoint
from tests.distributed.test_devices import PROMPTS, on_one_device, scores
from tests.engines import start_engine
from tests.serve.families import checks
from tests.serve.families.mtp import add_head, check_drafts
from tests.serve.research.adapters import EXPERTS, write_adapter
from tests.serve.speculation import check_async_scheduling

ON = {"data_parallel_attention": "on", "max_batch": 8}
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


def start(folder, buckets=(2, 80), **options):
    return start_engine(folder, EngineOptions(**checks.OPTIONS | ON | options), buckets)


@pytest.mark.parametrize(("name", "mesh"), [("plain", {"expert_parallel": 2}), ("hybrid", {})])
def test_it_matches_one_device(checkpoints, name, mesh):
    engine = start(checkpoints[name], **mesh, cache_tokens=1024, host_cache_mib=64)
    partition = engine.deployment.model.partition
    assert partition == (Partition(2, 4, True) if mesh else Partition(4, 2, True))
    gap = np.abs(scores(engine) - on_one_device(checkpoints[name])).max()
    print(f"{name} on {partition}: the largest gap is {gap:.1e}")
    assert gap < 1e-3
    check_async_scheduling(engine, [checks.request(one, max_tokens=20) for one in PROMPTS[::2]])

    # Each rank fills up, preempts, evicts to the host, and fetches from there.
    model = reference_model(checkpoints[name])
    crowd = [checks.request(random_tokens(90 + n, n), n, max_tokens=40) for n in range(10, 24)]
    for requests in crowd, [*crowd[:4], crowd[3]]:
        for asked, output in zip(requests, engine.generate(requests), strict=True):
            assert checks.largest_gap(model, asked, output) < 1e-3
    assert engine.scheduler.preemptions > 0
    assert all(pool.host.used_bytes for pool in engine.scheduler.pools)
    assert sum(pool.host.fetched_pages for pool in engine.scheduler.pools) > 0
    assert engine.scheduler.used_pages == 0


def test_adapters_forks_traces_and_new_weights(checkpoints, tmp_path):
    folder = checkpoints["hybrid"]
    tuned = write_adapter(folder, tmp_path, target_modules="all-linear", target_parameters=EXPERTS)
    engine, model = start(folder, [80], lora=[f"tuned={tmp_path}"]), reference_model(folder)
    nothing = Steering(0, np.zeros(engine.config.hidden_size))
    fields = [{"adapter": "tuned"}, {"steering": nothing}, {"returns": ["routed_experts"]}]
    asked = [checks.request(one, **own) for one, own in zip(PROMPTS, fields, strict=True)]
    asked += [checks.request(random_tokens(41, 7))] * 2  # the second is forked from the first
    outputs = engine.generate(asked)
    for reference, *pair in zip([tuned, *[model] * 4], asked, outputs, strict=True):
        assert checks.largest_gap(reference, *pair) < 1e-3
    engine.update_weights(folder)
    (alone,) = engine.generate(asked[2:3])
    np.testing.assert_array_equal(alone.routed_experts, outputs[2].routed_experts)
    assert (alone.tokens[0].token, alone.weights_version) == (outputs[2].tokens[0].token, "1")


@pytest.mark.parametrize("kernels", ["interpret", "xla"])
def test_kernels_run_on_each_ranks_tokens(checkpoints, monkeypatch, kernels):
    """The GPU interpreter cannot run on a mesh, so plain JAX gets the fused kernels' padding."""
    if kernels == "xla":
        monkeypatch.setattr(Kernels, "rows_for", lambda _, tokens: round_up(tokens, 16))
    sizes = {"tensor_parallel": 1, "expert_parallel": 2, "max_batch": 4, "step_tokens": 4}
    engine = start(checkpoints["hybrid"], [4], kernels=kernels, cache_tokens=1024, **sizes)
    asked = [checks.request(random_tokens(count, count), max_tokens=2) for count in (3, 1, 2)]
    for pair in zip(asked, engine.generate(asked), strict=True):
        assert checks.largest_gap(reference_model(checkpoints["hybrid"]), *pair) < 1e-3


def test_the_drafter(tmp_path):
    references = add_head(write_checkpoint(tmp_path, "qwen3_5_moe", **HYBRID))
    sizes = {"cache_tokens": 2048, "tensor_parallel": 1, "expert_parallel": 2}
    engine = checks.start(tmp_path, speculate="mtp", text_only=True, **sizes, **ON)
    check_drafts(engine, *references, async_scheduling=True)


def test_images(tmp_path, templates):
    template = templates("Qwen3-VL-Instruct").read_text()
    folder = write_checkpoint(tmp_path, "qwen3_vl_moe", template=template)
    engine = start(folder, [80], tensor_parallel=1, expert_parallel=2)
    checks.check_images(engine, PromptBuilder(engine.checkpoint, engine.options))


def test_flash_next(tmp_path):
    folder = write_checkpoint(tmp_path, "qwen4_exp_text", **HYBRID, ple_layer_ids=[1])
    engine, model = (
        start(folder, [80], tensor_parallel=1, expert_parallel=2),
        reference_model(folder),
    )
    asked = [checks.request(one, prompt_logprobs=True) for one in PROMPTS]
    for pair in zip(asked, engine.generate(asked), strict=True):
        assert checks.largest_gap(model, *pair) < 1e-3


def test_what_it_cannot_do_is_said(checkpoints):
    with pytest.raises(StartupError, match="multiple of 4"):
        start(checkpoints["hybrid"], max_batch=6)
    with pytest.raises(MeshError, match="at least two tensor-parallel groups"):
        start(checkpoints["hybrid"], tensor_parallel=8)
