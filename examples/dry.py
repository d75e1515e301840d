"""DRY: penalizes a token by the length of the repetition that it would go on with.

callwright serve --processor examples/dry.py:DRY
{"processors": {"dry": {"multiplier": 0.8, "breakers": [198]}}}
"""

import jax
import jax.numpy as jnp

from callwright.sampling import Context, Processor

LONGEST = 32


def step(logits: jax.Array, context: Context) -> jax.Array:
    tokens, places, settings = context.tokens, jnp.arange(len(context.tokens)), context.settings
    matches, lengths = places < context.position, jnp.zeros_like(tokens)
    for back, token in enumerate(context.last(LONGEST)[::-1], 1):
        is_breaker = (token == settings["breakers"]).any()
        matches &= (jnp.roll(tokens, back) == token) & (places >= back) & ~is_breaker
        lengths += matches
    excess = jnp.zeros(len(logits), int).at[tokens].max(lengths) - settings["allowed_length"]
    return logits - jnp.where(excess >= 0, settings["multiplier"] * settings["base"] ** excess, 0)


DRY = Processor(
    name="dry",
    settings={"multiplier": 0.8, "base": 1.75, "allowed_length": 2, "breakers": [-1] * 16},
    step=step,
)
