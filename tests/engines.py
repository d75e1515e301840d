"""Engines that start quickly. Nearly all of a tiny engine's start is XLA compiling its steps."""

from unittest import mock

from callwright.serve.engine import Engine
from callwright.serve.engine.runner.limits import EngineLimits


def start_engine(model, options, buckets, **arguments):
    """An engine that compiles only these sizes of step. The largest must be `step_tokens`.

    Each size costs seconds, and each size under `max_batch` compiles a sampler too. Engines with
    the same `max_batch`, vocabulary and processors find their sampler in the compile cache.
    """
    with mock.patch.object(EngineLimits, "buckets", list(buckets)):
        engine = Engine(model, options, **arguments)
    vars(engine.limits)["buckets"] = list(buckets)
    return engine
