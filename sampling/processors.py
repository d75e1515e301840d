"""Logits processors: a researcher's own pure functions, run inside the jitted step."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from callwright.sampling.spans import Array, Span

_Values = Mapping[str, Any]
_LARGEST_LOGIT = 1e30  # leaves room to divide by a temperature


@dataclass(frozen=True, kw_only=True, eq=False)
class Processor:
    """Its functions are written for one request. It is off unless a request names it."""

    name: str
    settings: _Values = field(default_factory=dict)
    """Defaults, which fix each setting's type and shape. Only `spans` sees those that are text."""
    state: Any = ()
    """The pytree that each request starts with."""
    apply: Callable[[jax.Array, Any, _Values], tuple[jax.Array, Any]] | None = None
    """(logits, state, settings) -> (logits, state). Forbidden tokens arrive as -inf."""
    observe: Callable[[Any, jax.Array, _Values], Any] | None = None
    """(state, token, settings) -> state, for every output token, drawn or injected."""
    spans: Callable[[_Values, Callable[[str], list[int]]], Sequence[Span]] | None = None
    """(settings, encode) -> the request's spans. It runs once, outside the jitted step."""

    def resolve(self, given: _Values) -> dict[str, Any]:
        """A request's settings over the defaults. Raises ValueError if one does not fit."""
        for key in given.keys() - self.settings.keys():
            raise ValueError(f"{self.name} has no setting {key!r}, only {list(self.settings)}")
        return {
            key: _like(default, given.get(key, default), f"{self.name}.{key}")
            for key, default in self.settings.items()
        }


class ProcessorSettings(NamedTuple):
    is_on: Array
    values: dict[str, Array]


def make_processor_settings(processor: Processor, given: _Values | None) -> ProcessorSettings:
    """One row. `given` is None for a request that does not name the processor."""
    values = processor.resolve(given or {})
    arrays = {key: value[None] for key, value in values.items() if not isinstance(value, str)}
    return ProcessorSettings(np.array([given is not None]), arrays)


def make_processor_state(processor: Processor) -> Any:
    return jax.tree.map(lambda leaf: _as_array(leaf)[None], processor.state)


def apply_processor(
    processor: Processor, logits: jax.Array, state: Any, settings: ProcessorSettings
) -> tuple[jax.Array, Any]:
    """Whatever the processor returns, no forbidden token comes back and some token is left."""
    if (apply := processor.apply) is None:
        return logits, state

    def run() -> Any:
        changed, new_state = jax.vmap(apply)(logits, state, settings.values)
        is_usable = (logits > -jnp.inf) & (changed > -jnp.inf)  # false for NaN
        changed = jnp.where(is_usable, changed.clip(-_LARGEST_LOGIT, _LARGEST_LOGIT), -jnp.inf)
        changed = select_rows(settings.is_on & is_usable.any(-1), changed, logits)
        return changed, select_rows(settings.is_on, new_state, state)

    result: tuple[jax.Array, Any] = lax.cond(settings.is_on.any(), run, lambda: (logits, state))
    return result


def observe_token(
    processor: Processor, state: Any, tokens: jax.Array, settings: ProcessorSettings, rows: Array
) -> Any:
    if (observe := processor.observe) is None:
        return state
    rows = rows & settings.is_on
    return lax.cond(
        rows.any(),
        lambda: select_rows(rows, jax.vmap(observe)(state, tokens, settings.values), state),
        lambda: state,
    )


def select_rows(condition: Array, new: Any, old: Any) -> Any:
    def select(new: jax.Array, old: jax.Array) -> jax.Array:
        return jnp.where(condition.reshape(-1, *[1] * (old.ndim - 1)), new, old).astype(old.dtype)

    return jax.tree.map(select, new, old)


def _as_array(value: Any) -> np.ndarray:
    array = np.asarray(value)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype))


def _like(default: Any, value: Any, name: str) -> Any:
    """The value in the default's type and shape. A short list keeps the default's tail."""
    if isinstance(default, str):
        if not isinstance(value, str):
            raise ValueError(f"{name} must be text")
        return value
    result = _as_array(default)
    try:
        given = np.asarray(value)
        with np.errstate(all="ignore"):
            cast = given.astype(result.dtype)
        is_exact = (
            np.isfinite(cast) == np.isfinite(given) if cast.dtype.kind == "f" else cast == given
        )
        if given.ndim == result.ndim and given.dtype.kind in "biuf" and is_exact.all():
            result[tuple(slice(size) for size in given.shape)] = cast
            return result
    except (TypeError, ValueError, OverflowError):
        pass
    shape = f" of shape up to {json.dumps(result.shape)}" if result.ndim else ""
    raise ValueError(f"{name} must be {result.dtype}{shape}")
