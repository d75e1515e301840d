"""Gives up on a reply once the model has been unsure for a while, but never inside a call.

callwright serve --processor examples/early_stopping.py:CONFIDENCE
{"processors": {"confidence": {"least": 0.3}}}
"""

import jax
import jax.numpy as jnp

from callwright.sampling import Context, Phase, Processor, Result

WINDOW = 16


def step(logits: jax.Array, context: Context) -> Result:
    recent = jnp.append(context.state[1:], jax.nn.softmax(logits).max())
    is_text = (context.phase == Phase.PROSE) | (context.phase == Phase.REASONING)
    is_lost = recent.mean() < context.settings["least"]
    values = {"token": recent[-1], "window": recent.mean()}
    return Result(state=recent, end=is_lost & is_text, values=values)


CONFIDENCE = Processor(
    name="confidence", settings={"least": 0.3}, state=jnp.ones(WINDOW), step=step
)
