"""Processors on plain arrays, as their authors test them."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from callwright.sampling import (
    Phase,
    Processor,
    Result,
    SamplingParams,
    make_settings,
    make_state,
    run_processor,
    sample,
)
from callwright.serve.engine.checks import check_processors
from callwright.serve.startup_errors import StartupError
from examples.dry import DRY
from examples.watermark import WATERMARK, green_list
from examples.xtc import XTC

PROBS = np.array([0.5, 0.3, 0.12, 0.05, 0.03])


@pytest.mark.parametrize(
    ("settings", "penalties"),
    [
        ({}, {4: 0.8 * 1.75, 6: 0.8}),
        ({"breakers": [1]}, {4: 0.8, 6: 0.8}),
        ({"allowed_length": 4}, {}),
    ],
)
def test_dry(settings, penalties):
    """The text ends in 1 2 3. Earlier, 4 followed all of that, 6 followed 2 3, and 7 only 3."""
    given = {"prompt": [1, 2, 3, 4, 5, 2, 3, 6, 3, 7], "output": [1, 2, 3], "settings": settings}
    logits = run_processor(DRY, np.zeros(8), **given).logits
    np.testing.assert_allclose(-logits, [penalties.get(token, 0) for token in range(8)], rtol=1e-6)


def test_xtc():
    def kept(**given):
        return np.isfinite(run_processor(XTC, np.log(PROBS), **given).logits).tolist()

    assert kept(settings={"probability": 1}) == [False, False, True, True, True]
    assert all(kept(settings={"probability": 1}, phase=Phase.VALUE))
    assert all(kept(settings={"probability": 1, "threshold": 0.6}))
    assert {all(kept(seed=seed)) for seed in range(5)} == {False, True}


def test_an_older_processor_observes_the_output():
    result = run_processor(WATERMARK, np.zeros(50), output=[3, 9], settings={"key": 4})
    np.testing.assert_array_equal(result.logits > 0, green_list(9, 50, 4, 0.25))
    assert result.state == 9


@pytest.mark.parametrize(("stage", "count"), [("before", 5), ("after", 2)])
def test_a_stage_is_before_or_after_temperature_and_truncation(stage, count):
    def step(logits, _):
        return Result(values={"count": jnp.isfinite(logits).sum(), "gap": logits[0] - logits[1]})

    own = [Processor(name="own", step=step, stage=stage)]
    params = SamplingParams(temperature=0.5, top_k=2, processors={"own": {}})
    rows = make_state([], 5, processors=own), make_settings(params, 0, 5, processors=own)
    drawn, state = jax.jit(lambda *given: sample(*given, processors=own))(
        np.log(PROBS)[None], *rows
    )
    gap = np.log(0.5 / 0.3) * (2 if stage == "after" else 1)
    assert (drawn.values["own"]["count"], drawn.values["own"]["gap"][0]) == (
        count,
        pytest.approx(gap),
    )
    assert state.tokens[0, :2].tolist() == [drawn.tokens[0, 0], -1]


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        (
            {"step": lambda logits, _: logits[:3]},
            r"logits of the shape \(3,\), which must be \(5,\)",
        ),
        ({"step": lambda logits, _: (logits, ())}, "a tuple for logits"),
        ({"step": lambda logits, _: logits if logits[0] > 0 else 0}, "TracerBoolConversionError"),
        ({"step": lambda logits, _: Result(state=logits), "state": 0}, "state of the shape"),
        ({"step": lambda logits, _: Result(state=logits[0]), "state": 0}, "start it as 0.0"),
        ({"step": lambda logits, _: Result(values={"all": logits})}, "all of the shape"),
        ({"apply": lambda logits, *_: logits}, r"the pair \(logits, state\)"),
        ({"observe": lambda *_: (1, 2), "state": 0}, "observe returned a state like"),
        ({"step": lambda logits, _: logits, "hidden_layer": 2}, "from -1 to 1"),
        ({"step": lambda logits, _: logits, "stage": "late"}, "stage must be one of"),
    ],
)
def test_a_faulty_processor_is_named_with_the_cause(fields, cause):
    with pytest.raises(StartupError, match=f"'mine' fails: .*{cause}"):
        check_processors([Processor(name="mine", **fields)], 5, 4, 2)


def test_a_processor_is_tried_at_the_engines_context():
    def step(logits, context):
        return logits + jax.lax.dynamic_slice(context.tokens, [context.position - 128], [128]).sum()

    own = [Processor(name="mine", step=step)]
    check_processors(own, 5, max_context=128)
    with pytest.raises(StartupError, match="128"):
        check_processors(own, 5, max_context=127)
