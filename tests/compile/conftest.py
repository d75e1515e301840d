"""Targets for the real TPU and H100 compilers, which run without the hardware.

Run through `make test-compile`: libtpu needs an environment of its own.
"""

import importlib.util
import json
import os

import pytest

from callwright.serve.planning.targets import keep_off_the_hardware, target_named

keep_off_the_hardware()
os.environ["JAX_ENABLE_COMPILATION_CACHE"] = "false"  # the compilers are what is tested


def compilable(name):
    """The target of this name. scripts/test-compile installs libtpu wherever it is offered."""
    target = target_named(name)
    if target.chip.platform == "tpu" and not importlib.util.find_spec("libtpu"):
        pytest.skip("NOT COMPILED FOR TPU: libtpu is not installed")
    return target


class OneChip:
    def __init__(self, name):
        from callwright.kernels_pallas.registry import kernels_for
        from callwright.serve.planning.compilers import devices_of

        (self.device,) = devices_of(compilable(name))
        self.platform = self.device.platform
        self.kernels = kernels_for(f"pallas-{self.platform}", self.platform)

    def compile(self, function, operands, **options):
        from callwright.serve.planning.compilers import compile_for_one

        return compile_for_one(self.device, function, *operands, **options)

    def kernel_count(self, compiled):
        call = "tpu_custom_call" if self.platform == "tpu" else "mosaic_gpu"
        return compiled.as_text().count(f'custom_call_target="{call}')


@pytest.fixture(
    scope="session", params=[pytest.param("v5e", marks=pytest.mark.slow), "v6e", "h100"]
)
def target(request):
    return OneChip(request.param)


@pytest.fixture(scope="session")
def config_file(shared):
    return lambda name: shared / "qwen" / "configs" / f"{name}.json"


@pytest.fixture(scope="session")
def config(config_file):
    return lambda name: json.loads(config_file(name).read_text())
