"""Pure functions from logits and per-row state to tokens and state."""

from callwright.sampling.params import SamplingParams

__all__ = ["SamplingParams"]
