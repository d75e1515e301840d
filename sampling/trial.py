"""Runs one processor with no model: for its author's tests, and for the check at start-up."""

from collections.abc import Mapping, Sequence
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from callwright.sampling.context import Phase, Result
from callwright.sampling.params import SamplingParams
from callwright.sampling.processing import ProcessorInputs, apply_processors, stepped
from callwright.sampling.processors import Processor, Stage
from callwright.sampling.sampler import observe
from callwright.sampling.state import make_settings, make_state


def run_processor(
    processor: Processor,
    logits: ArrayLike,  # [vocabulary]
    *,
    prompt: Sequence[int] = (),
    output: Sequence[int] = (),
    settings: Mapping[str, Any] | None = None,
    state: Any = None,
    seed: int = 0,
    phase: Phase = Phase.PROSE,
    hidden: ArrayLike | None = None,
    coupled: ArrayLike | None = None,
    max_context: int = 4096,
) -> Result:
    """One step, traced and guarded as in the engine, with every field of its result filled in.

    Unless a `state` is given, the processor starts from its own and observes the `output`.
    `Result.span` is an index, or -1. `max_context` is the length of `Context.tokens`.
    """
    _check_definition(processor)
    rows, name = jnp.asarray(logits, jnp.float32)[None], processor.name
    params, size, own = (
        SamplingParams(processors={name: settings or {}}),
        rows.shape[1],
        [processor],
    )
    fixed = make_settings(params, seed, size, processors=own)
    length = max(max_context, len(prompt) + len(output) + 1)
    whole = make_state(prompt, size, processors=own, max_length=length)
    tokens, count = np.array([[*output, 0]], np.int32), np.array([len(output)], np.int32)
    whole = observe(whole, fixed, tokens, count, own)
    if state is not None:
        whole = whole._replace(processors={name: jax.tree.map(_as_row, state)})
    if processor.step:
        given = int(phase), hidden, coupled
        inputs = ProcessorInputs(*(None if one is None else _as_row(one) for one in given))
        fields = stepped(processor, rows, whole, fixed, inputs)
    else:
        changed, states = apply_processors(rows, whole.processors, fixed, own)
        fields = changed, states[name], np.array([-1]), np.array([False]), np.array([-1]), {}
    changed, new_state, token, end, span, values = jax.tree.map(lambda one: one[0], fields)
    return Result(changed, state=new_state, token=token, end=end, span=span, values=values)


def _as_row(value: Any) -> jax.Array:
    return jnp.asarray(value)[None]


def _check_definition(processor: Processor) -> None:
    if processor.stage not in get_args(Stage):
        raise ValueError(f"stage must be one of {get_args(Stage)}, not {processor.stage!r}")
    if processor.apply and processor.step:
        raise ValueError("it may have apply or step, but not both")
    needs_step = processor.stage == "after" or processor.hidden_layer is not None
    if (needs_step or processor.coupled) and not processor.step:
        raise ValueError("stage, hidden_layer and coupled are only for a processor with a step")
