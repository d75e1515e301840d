"""What a request asks of the sampler, as plain Python values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from callwright.sampling.errors import RequestError, as_float, as_int, wrong_type
from callwright.sampling.spans import Span

_RANGES = {
    "temperature": (0, 100),
    "top_k": (-1, math.inf),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.01, 100),
}


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The defaults sample from the model's own distribution. None stands for a default.

    In order: penalties and bias, the mask, processors, temperature, top-k, top-p and min-p.
    """

    temperature: float = 1.0
    """0 is greedy."""
    top_k: int = 0
    """0 and -1 keep every token."""
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    """Subtracted from each token that the output holds."""
    frequency_penalty: float = 0.0
    """Subtracted from a token once for each time that the output holds it."""
    repetition_penalty: float = 1.0
    """Scales down each token that the prompt or the output holds."""
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None
    spans: Sequence[Span] = ()
    processors: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Turns on each loaded processor that it names, with these settings."""

    def __post_init__(self) -> None:
        """Make every value plain Python, so that no later step meets a type that it cannot use."""
        for name, (low, high) in _RANGES.items():
            value = getattr(self, name)
            value = getattr(SamplingParams, name) if value is None else value
            value = as_int(name, value) if name == "top_k" else as_float(name, value)
            self._set(name, _within(name, value, low, high))
        if self.seed is not None:
            self._set("seed", as_int("seed", self.seed))
        biases = {}
        for token, bias in _as_mapping("logit_bias", self.logit_bias).items():
            bias = _within(f"logit_bias[{token}]", as_float("logit_bias", bias), -100, 100)
            biases[as_int("logit_bias", token)] = bias
        self._set("logit_bias", biases)
        self._set("processors", _as_mapping("processors", self.processors))
        spans = () if self.spans is None else self.spans
        if not isinstance(spans, Sequence) or not all(isinstance(one, Span) for one in spans):
            raise RequestError("spans must be a sequence of Span", param="spans")
        self._set("spans", spans)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def _within(name: str, value: float, low: float, high: float) -> float:
    if not low <= value <= high:
        raise RequestError(f"{name} must be between {low} and {high}, not {value}", param=name)
    return value


def _as_mapping(name: str, value: Any) -> Mapping[Any, Any]:
    if value is not None and not isinstance(value, Mapping):
        raise wrong_type(name, "a mapping", value)
    return value or {}
