"""Pure functions from logits and per-row state to tokens and state."""
