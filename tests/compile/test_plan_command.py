import json
import os
import subprocess
import sys

import pytest

from callwright.serve.planning.targets import CHIPS
from tests.compile.conftest import compilable

SMALL = {
    "model_type": "qwen3",
    "vocab_size": 1024,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "max_position_embeddings": 2**30,
}
# The command must set libtpu's variables itself. If it has not, this ends it before libtpu loads.
GUARDED = """
import os, sys
def guard(event, arguments):
    if event == "import" and arguments[0].split(".")[0] in ("jax", "libtpu"):
        if not (os.environ.get("TPU_SKIP_MDS_QUERY") and os.environ.get("TPU_WORKER_HOSTNAMES")):
            os._exit(99)
sys.addaudithook(guard)
from callwright.serve.cli import main
sys.exit(main())
"""


@pytest.fixture
def plan(tmp_path):
    def run(config, target, *flags):
        flags = f"--target={compilable(target)}", *flags
        environment = {k: v for k, v in os.environ.items() if not k.startswith(("TPU_", "JAX_"))}
        command = [sys.executable, "-c", GUARDED, "plan", config, *flags]
        environment["XDG_CACHE_HOME"] = str(tmp_path)
        return subprocess.run(command, env=environment, capture_output=True, text=True)

    return run


@pytest.fixture
def small(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(SMALL))
    return tmp_path


def test_a_model_that_does_not_fit_still_has_its_kernels(plan, config_file):
    result = plan(config_file("Qwen3-30B-A3B"), "v5e-1", "--quantize=int8", "--json")
    made = json.loads(result.stdout)
    assert (result.returncode, made["fits"], made["cache_tokens"]) == (0, False, 0)
    assert made["kernels"]["grouped_matmul"]["implementation"] == "pallas-tpu"
    assert round(made["memory_per_chip"]["weights"] / 1e9) == 31
    # Qwen gives 3.3 billion active parameters, of which the embedding's 0.3 are not read.
    assert round(made["bytes_read_per_token"] / 1e9, 1) == 3.1
    assert made["ms_per_token_lower_bound"] == pytest.approx(3.1e12 / CHIPS["v5e"].bandwidth, 0.02)


def test_a_context_that_the_cache_cannot_hold(plan, small):
    made = json.loads(plan(small, "v6e-1", f"--max-context={2**26}", "--json").stdout)
    assert not made["fits"]
    assert 2**23 < made["cache_tokens"] < 2**26
    assert "--max-context" in made["reason"]


@pytest.mark.slow
def test_the_report_for_people(plan, small):
    text = plan(small, "h100", "--max-context=64", "--step-tokens=4").stdout
    for words in (
        "Fits on h100-1",
        "pallas-gpu",
        "Lower bound",
        "4,096 tokens",
        "0 host round trips",
    ):
        assert words in text


@pytest.mark.slow
def test_another_gpu_is_planned_with_its_own_compiler(plan, small):
    result = plan(small, "a100", "--max-context=64", "--step-tokens=4", "--json")
    made = json.loads(result.stdout or pytest.fail(result.stderr))
    assert (made["fits"], made["not_compiled"]) == (True, None)
    assert made["programs"]["decode"]["launches"] > 0
    assert {one["implementation"] for one in made["kernels"].values()} == {"pallas-mma"}


@pytest.mark.slow
def test_a_kernel_that_overflows_the_targets_shared_memory_is_not_planned_on(plan, small):
    (small / "config.json").write_text(json.dumps(SMALL | {"head_dim": 512}))
    made = json.loads(plan(small, "l40s", f"--cache-tokens={2**30}", "--json").stdout)
    assert "exceeds available shared memory" in made["kernels"]["paged_attention"]["reason"]
