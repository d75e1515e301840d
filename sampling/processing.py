"""Runs processors on a batch, and keeps what they return from breaking the constraint."""

import dataclasses
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.sampling.context import NO_TOKEN, Context, Phase, Result
from callwright.sampling.processors import Processor, ProcessorSettings, Stage
from callwright.sampling.spans import MAX_SPANS, Array
from callwright.sampling.state import SamplerSettings, SamplerState, step_keys

_LARGEST_LOGIT = 1e30  # leaves room to divide by a temperature


class ProcessorInputs(NamedTuple):
    """What a `Context` has from outside the sampler."""

    phase: Array | None = None  # [rows]
    hidden: Array | None = None  # [rows, hidden size]
    coupled: Array | None = None  # [rows, coupled requests, vocabulary]


class Effects(NamedTuple):
    """What the processors' results do, besides changing logits and state."""

    token: jax.Array  # [rows] or NO_TOKEN
    ends: jax.Array  # [rows]
    withheld_spans: jax.Array  # [rows, MAX_SPANS] those that wait for a processor to fire them
    values: dict[str, dict[str, jax.Array]]  # [rows], by processor and then by name

    @classmethod
    def none(cls, rows: int) -> "Effects":
        no_span = jnp.zeros((rows, MAX_SPANS), bool)
        return cls(jnp.full(rows, NO_TOKEN), jnp.zeros(rows, bool), no_span, {})


def apply_processors(
    logits: jax.Array,  # [rows, vocabulary]
    states: dict[str, Any],
    settings: SamplerSettings,
    processors: Sequence[Processor],
    rows: jax.Array | bool = True,
) -> tuple[jax.Array, dict[str, Any]]:
    """Run each one's `apply`, in these rows."""
    states = dict(states)
    for one in (one for one in processors if one.apply):
        own = settings.processors[one.name]
        logits, states[one.name] = _applied(one, logits, states[one.name], own, own.is_on & rows)
    return logits, states


def step_processors(
    logits: jax.Array,  # [rows, vocabulary]
    state: SamplerState,
    settings: SamplerSettings,
    processors: Sequence[Processor],
    stage: Stage,
    inputs: ProcessorInputs,
    effects: Effects,
) -> tuple[jax.Array, SamplerState, Effects]:
    """Run the `step` of each one at this stage."""
    for one in (one for one in processors if one.step and one.stage == stage):
        own = settings.processors[one.name]
        logits, own_state, token, ends, span, values = stepped(one, logits, state, settings, inputs)
        state = state._replace(processors=state.processors | {one.name: own_state})
        is_withheld = (own.span_indices >= 0) & (own.span_indices != span[:, None])
        effects = Effects(
            jnp.where(own.is_on & (token >= 0), token, effects.token),
            effects.ends | (own.is_on & ends),
            effects.withheld_spans | is_withheld,
            effects.values | {one.name: values},
        )
    return logits, state, effects


def stepped(
    processor: Processor,
    logits: jax.Array,  # [rows, vocabulary]
    state: SamplerState,
    settings: SamplerSettings,
    inputs: ProcessorInputs,
) -> tuple[Any, ...]:
    """The fields of each row's `Result`. Only the first two are safe to use if it is off."""
    own, own_state = settings.processors[processor.name], state.processors[processor.name]

    def step_one(logits: jax.Array, key: jax.Array, fields: dict[str, Any]) -> tuple[Any, ...]:
        assert processor.step is not None
        key = jax.random.fold_in(key, jnp.uint32(zlib.crc32(processor.name.encode())))
        result = processor.step(logits, context := Context(key=key, **fields))
        return _fields_of(result if isinstance(result, Result) else Result(result), logits, context)

    def run() -> tuple[Any, ...]:
        phase, hidden, coupled = inputs
        fields = {
            "tokens": state.tokens,
            "prompt_length": state.prompt_length,
            "position": state.position,
            "phase": jnp.full(len(logits), Phase.PROSE) if phase is None else phase,
            "state": own_state,
            "settings": own.values,
            "hidden": None if processor.hidden_layer is None else hidden,
            "coupled": None if coupled is None else coupled[:, : processor.coupled],
        }
        changed, new_state, *rest = jax.vmap(step_one)(logits, step_keys(settings, state), fields)
        return *_guarded(changed, new_state, logits, own_state, own.is_on), *rest

    def skip() -> tuple[Any, ...]:
        return logits, own_state, *jax.tree.map(jnp.zeros_like, jax.eval_shape(run)[2:])

    return tuple(lax.cond(own.is_on.any(), run, skip))


def observe_token(
    processor: Processor, state: Any, tokens: jax.Array, settings: ProcessorSettings, rows: Array
) -> Any:
    if (observe := processor.observe) is None:
        return state
    rows = rows & settings.is_on

    def run() -> Any:
        new: Any = jax.vmap(lambda old, *rest: _state_like(old, observe(old, *rest), "observe"))
        return select_rows(rows, new(state, tokens, settings.values), state)

    return lax.cond(rows.any(), run, lambda: state)


def select_rows(condition: Array, new: Any, old: Any) -> Any:
    def select(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(condition.reshape(-1, *[1] * (old.ndim - 1)), new, old).astype(old.dtype)

    return jax.tree.map(select, new, old)


def unpadded(processor: Processor, size: int) -> Processor:
    """The same processor, for logits that are padded beyond a vocabulary of this size."""
    apply, step = processor.apply, processor.step

    def apply_unpadded(logits: jax.Array, *rest: Any) -> tuple[jax.Array, Any]:
        assert apply is not None
        changed, state = apply(logits[:size], *rest)
        return logits.at[:size].set(changed), state

    def step_unpadded(logits: jax.Array, context: Context) -> Result:
        assert step is not None
        if context.coupled is not None:
            context = dataclasses.replace(context, coupled=context.coupled[:, :size])
        result = step(logits[:size], context)
        result = result if isinstance(result, Result) else Result(result)
        changed = logits if result.logits is None else logits.at[:size].set(result.logits)
        return dataclasses.replace(result, logits=changed)

    return dataclasses.replace(
        processor, apply=apply and apply_unpadded, step=step and step_unpadded
    )


def _applied(
    processor: Processor, logits: jax.Array, state: Any, settings: ProcessorSettings, rows: Array
) -> tuple[jax.Array, Any]:
    def apply_one(logits: jax.Array, state: Any, values: Any) -> tuple[jax.Array, Any]:
        assert processor.apply is not None
        if not isinstance(pair := processor.apply(logits, state, values), tuple | list):
            raise TypeError("apply must return the pair (logits, state)")
        return _shaped("logits", pair[0], logits.shape), _state_like(state, pair[1], "apply")

    def run() -> tuple[jax.Array, Any]:
        changed, new_state = jax.vmap(apply_one)(logits, state, settings.values)
        return _guarded(changed, new_state, logits, state, rows)

    result: tuple[jax.Array, Any] = lax.cond(rows.any(), run, lambda: (logits, state))
    return result


def _guarded(
    changed: jax.Array, new_state: Any, logits: jax.Array, state: Any, rows: Array
) -> tuple[jax.Array, Any]:
    """Whatever a processor returns, no forbidden token comes back and some token is left."""
    is_usable = (logits > -jnp.inf) & (changed > -jnp.inf)  # false for NaN
    changed = jnp.where(is_usable, changed.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT), -jnp.inf)
    changed = select_rows(rows & is_usable.any(-1), changed, logits)
    return changed, select_rows(rows, new_state, state)


def _fields_of(result: Result, logits: jax.Array, context: Context) -> tuple[Any, ...]:
    span, state = _shaped("span", result.span), context.state
    return (
        logits if result.logits is None else _shaped("logits", result.logits, logits.shape),
        state if result.state is None else _state_like(state, result.state, "step"),
        _shaped("token", result.token).astype(jnp.int32),
        _shaped("end", result.end).astype(bool),
        (jnp.where(span, 0, -1) if span.dtype == bool else span).astype(jnp.int32),
        {name: _shaped(name, one).astype(jnp.float32) for name, one in result.values.items()},
    )


def _shaped(name: str, value: Any, shape: tuple[int, ...] = ()) -> jax.Array:
    if isinstance(value, tuple):
        raise TypeError(f"it returned a tuple for {name}, which must be an array")
    if (array := jnp.asarray(value)).shape != shape:
        raise TypeError(f"it returned {name} of the shape {array.shape}, which must be {shape}")
    return array


def _state_like(old: Any, new: Any, function: str) -> Any:
    before, after = (jax.tree.structure(one) for one in (old, new))
    if before != after:  # type: ignore[operator]
        raise TypeError(f"{function} returned a state like {after}, but it started as {before}")

    def leaf(old: jax.Array, new: Any) -> jax.Array:
        if jnp.shape(new) not in (old.shape, ()):
            shapes = f"{jnp.shape(new)}, but it started as {old.shape}"
            raise TypeError(f"{function} returned a state of the shape {shapes}")
        is_cut = jnp.issubdtype(jnp.result_type(new), jnp.floating) and old.dtype.kind in "biu"
        if is_cut and function == "step":
            raise TypeError(f"step returned floats for a state of {old.dtype}; start it as 0.0")
        return jnp.broadcast_to(new, old.shape)

    return jax.tree.map(leaf, old, new)
