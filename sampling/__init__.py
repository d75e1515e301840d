"""Pure functions from logits and per-row state to tokens and state."""

from callwright.sampling.params import SamplingParams
from callwright.sampling.processors import Processor
from callwright.sampling.spans import (
    AfterToken,
    AtBudget,
    AtStart,
    InsteadOfEnd,
    InsteadOfToken,
    Span,
)

__all__ = [
    "AfterToken",
    "AtBudget",
    "AtStart",
    "InsteadOfEnd",
    "InsteadOfToken",
    "Processor",
    "SamplingParams",
    "Span",
]
