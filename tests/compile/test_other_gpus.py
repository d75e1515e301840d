"""Whole steps for the GPUs that have no wgmma, each in a process of its own, as Mosaic demands.

All of them take a quarter of an hour, so only `make test-gpus` runs more than two decode steps.
"""

import json
import os
import subprocess
import sys

import pytest

from tests.compile.deployments import HYBRID, PLAIN

pytestmark = pytest.mark.slow
rarely = pytest.mark.skipif(not os.environ.get("ALL_GPUS"), reason="run by `make test-gpus`")

DEPLOYMENTS = {
    "rtx4090": (PLAIN, "int4"),
    "b200": (HYBRID, "fp8"),
    "rtx5090": (PLAIN, "int4"),
    "a100": (HYBRID, "int8"),
    "l40s": (HYBRID, "fp8"),
}
TARGETS = list(DEPLOYMENTS)


def compiled(config_file, target, tokens, deployment=None):
    name, quantize = deployment or DEPLOYMENTS[target]
    command = [sys.executable, "-m", "benchmarks.kernels.steps", config_file(name)]
    flags = [f"--target={target}", f"--quantize={quantize}", f"--tokens={tokens}"]
    result = subprocess.run([*command, *flags], capture_output=True, text=True)
    print(step := json.loads(result.stdout or pytest.fail(result.stderr)))
    assert step["kernels"] == ["pallas-mma"]
    assert step["host_round_trips"] == 0
    assert step["scratch_bytes"] < step["reserved_bytes"]
    return step


@pytest.mark.parametrize(
    "target", [*TARGETS[:2], *(pytest.param(one, marks=rarely) for one in TARGETS[2:])]
)
def test_a_decode_step(config_file, target):
    step = compiled(config_file, target, 1)
    assert step["launches"] <= 500
    assert (step["graph_launches"], step["spilled_bytes"]) == (1, 0)
    assert step["bytes_moved"] < 1.15 * step["bytes_needed"]


@rarely
@pytest.mark.parametrize("target", TARGETS)
def test_a_prefill_step(config_file, target):
    assert compiled(config_file, target, 512 if target == "rtx4090" else 2048)["launches"] <= 1500


@rarely
@pytest.mark.parametrize("tokens", [1, 512])
def test_experts_in_host_memory_take_no_room_on_the_device(config_file, tokens):
    step = compiled(config_file, "rtx4090", tokens, (HYBRID, "int4"))
    assert step["host_bytes"] > 5 * step["scratch_bytes"]
