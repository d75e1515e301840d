"""The choices that only hardware can settle. Each can be taken the other way for a while."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator
from typing import Any
from unittest import mock

from callwright.kernels_pallas.registry import Kernels, with_options
from callwright.kernels_pallas.selection import select_kernels
from callwright.model.workload import workload_of
from callwright.serve.engine import Engine
from callwright.serve.engine.runner.programs import ModelPrograms


def flipped_scheduling(engine: Engine) -> Any:
    return mock.patch.object(engine._loop, "async_scheduling", not engine._loop.async_scheduling)


def without_fusion(engine: Engine) -> Any:
    return _with_kernels(engine, dataclasses.replace(engine.kernels, fused={}))


def without_dependent_launch(engine: Engine) -> Any:
    fused = {
        name: with_options(one, dependent_launch=False) if one.implementation != "xla" else one
        for name, one in engine.kernels.fused.items()
    }
    return _with_kernels(engine, dataclasses.replace(engine.kernels, fused=fused))


def without_8bit_prefill(engine: Engine) -> Any:
    return _with_kernels(engine, dataclasses.replace(engine.kernels, prefill_matmul=None))


@functools.cache
def mma_kernels(engine: Engine) -> Kernels:
    """The kernels of GPUs that have no wgmma. One that fails its check raises."""
    return select_kernels("pallas-mma", workload_of(engine.deployment.model))


def without_wgmma(engine: Engine) -> Any:
    return _with_kernels(engine, mma_kernels(engine))


@contextlib.contextmanager
def _with_kernels(engine: Engine, kernels: Kernels) -> Iterator[None]:
    """On the same weights and cache. Only the steps that run are compiled."""
    worker = engine.deployment.worker
    programs = ModelPrograms(engine.deployment.model, kernels, engine.limits, worker.programs.mesh)
    with mock.patch.object(worker, "programs", programs):
        yield
