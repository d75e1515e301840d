"""What a request asks of the sampler, as plain Python values."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from callwright.sampling.spans import Span


@dataclass(frozen=True, kw_only=True)
class SamplingParams:
    """The defaults sample from the model's own distribution.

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
        _check_range("temperature", self.temperature, 0, 100)
        _check_range("top_k", self.top_k, -1, math.inf)
        _check_range("top_p", self.top_p, 0, 1)
        _check_range("min_p", self.min_p, 0, 1)
        _check_range("presence_penalty", self.presence_penalty, -2, 2)
        _check_range("frequency_penalty", self.frequency_penalty, -2, 2)
        _check_range("repetition_penalty", self.repetition_penalty, 0.01, 100)
        for token, bias in self.logit_bias.items():
            _check_range(f"logit_bias[{token}]", bias, -100, 100)


def _check_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise ValueError(f"{name} must be between {low} and {high}, not {value}")
