"""Forbids any token that would repeat an n-gram of the prompt or the output.

callwright serve --processor examples/no_repeat_ngram.py:NO_REPEAT
{"processors": {"no_repeat": {"size": 3}}}
"""

import jax
import jax.numpy as jnp

from callwright.sampling import Context, Processor

LONGEST = 16


def step(logits: jax.Array, context: Context) -> jax.Array:
    tokens, places = context.tokens, jnp.arange(len(context.tokens))
    repeats = places < context.position  # where the tokens before are the same as here
    for back, token in enumerate(context.last(LONGEST - 1)[::-1], 1):
        is_same = (jnp.roll(tokens, back) == token) & (places >= back)
        repeats &= is_same | (back >= context.settings["size"])
    return logits.at[tokens].add(jnp.where(repeats, -jnp.inf, 0))


NO_REPEAT = Processor(name="no_repeat", settings={"size": 3}, step=step)
