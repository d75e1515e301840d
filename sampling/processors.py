"""Logits processors: a researcher's own pure functions. `processing.py` runs them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import jax
import numpy as np

from callwright.sampling.context import Context, Result
from callwright.sampling.params import SamplingParams
from callwright.sampling.spans import MAX_SPANS, Array, ByProcessor, Span

_Values = Mapping[str, Any]
Stage = Literal["before", "after"]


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
    step: Callable[[jax.Array, Context], jax.Array | Result] | None = None
    """(logits, context) -> logits, or a `Result`. It can see and do more than `apply`."""
    stage: Stage = "before"
    """Whether `step` runs before or after temperature, top-k, top-p and min-p."""
    hidden_layer: int | None = None
    """The layer whose output `step` gets as `context.hidden`. -1 is after the final norm."""
    coupled: int = 0
    """How many coupled requests' logits `step` gets as `context.coupled`."""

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
    span_indices: Array  # [rows, MAX_SPANS] each span's index among those it fires, or -1


def make_processor_settings(processor: Processor, params: SamplingParams) -> ProcessorSettings:
    """One row."""
    given = params.processors.get(processor.name)
    values = processor.resolve(given or {})
    arrays = {key: value[None] for key, value in values.items() if not isinstance(value, str)}
    own = [n for n, span in enumerate(params.spans) if span.trigger == ByProcessor(processor.name)]
    indices = np.full((1, MAX_SPANS), -1, np.int32)
    indices[0, own] = range(len(own))
    return ProcessorSettings(np.array([given is not None]), arrays, indices)


def make_processor_state(processor: Processor) -> Any:
    return jax.tree.map(lambda leaf: _as_array(leaf)[None], processor.state)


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
