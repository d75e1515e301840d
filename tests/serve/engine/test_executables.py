from unittest import mock

import pytest

from callwright.sampling import SamplingParams
from callwright.serve.engine import EngineOptions, Request
from callwright.serve.engine.runner import steps
from tests.checkpoints import edit_json, random_tokens, write_checkpoint
from tests.engines import start_engine

pytestmark = pytest.mark.slow


def test_a_restart_traces_only_what_has_changed(tmp_path):
    folder, cache = write_checkpoint(tmp_path / "model"), tmp_path / "steps"
    request = Request(random_tokens(11), sampling=SamplingParams(temperature=0), max_tokens=5)

    def start(step_cache=cache):
        options = EngineOptions(dtype="float32", max_batch=1, step_tokens=8, cache_tokens=64)
        with mock.patch.object(steps, "forward", autospec=True, side_effect=steps.forward) as step:
            engine = start_engine(folder, options, [8], step_cache=step_cache)
        return step.call_count, engine.generate([request])[0].tokens

    _, expected = start(None)  # this also leaves the step in JAX's own cache
    assert [start(), start()] == [(1, expected), (0, expected)]

    (saved,) = cache.iterdir()
    saved.write_bytes(saved.read_bytes()[:1000])
    assert start() == (1, expected)

    edit_json(folder / "config.json", rms_norm_eps=0.5)
    traces, tokens = start()
    assert traces == 1
    assert tokens != expected
