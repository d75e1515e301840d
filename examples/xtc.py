"""XTC: now and then, drops every likely token but the least likely of them. Calls are left alone.

callwright serve --processor examples/xtc.py:XTC
{"processors": {"xtc": {"threshold": 0.1, "probability": 0.5}}}
"""

import jax
import jax.numpy as jnp

from callwright.sampling import Context, Phase, Processor


def step(logits: jax.Array, context: Context) -> jax.Array:
    probs = jax.nn.softmax(logits)
    least_likely = probs.min(where=probs >= context.settings["threshold"], initial=1)
    is_due = jax.random.bernoulli(context.key, context.settings["probability"])
    is_text = (context.phase == Phase.PROSE) | (context.phase == Phase.REASONING)
    return jnp.where(is_due & is_text & (probs > least_likely), -jnp.inf, logits)


XTC = Processor(
    name="xtc", settings={"threshold": 0.1, "probability": 0.5}, step=step, stage="after"
)
