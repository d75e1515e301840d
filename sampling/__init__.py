"""Pure functions from logits and per-row state to tokens and state."""

from callwright.sampling.context import Context, Phase, Result
from callwright.sampling.mask import Mask
from callwright.sampling.params import SamplingParams
from callwright.sampling.processors import Processor
from callwright.sampling.sampler import observe, sample
from callwright.sampling.spans import (
    AfterToken,
    AtBudget,
    AtStart,
    ByProcessor,
    InsteadOfEnd,
    InsteadOfToken,
    Span,
)
from callwright.sampling.state import make_settings, make_state
from callwright.sampling.trial import run_processor

__all__ = [
    "AfterToken",
    "AtBudget",
    "AtStart",
    "ByProcessor",
    "Context",
    "InsteadOfEnd",
    "InsteadOfToken",
    "Mask",
    "Phase",
    "Processor",
    "Result",
    "SamplingParams",
    "Span",
    "make_settings",
    "make_state",
    "observe",
    "run_processor",
    "sample",
]
