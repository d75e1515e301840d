"""Classifier-free guidance (Sanchez et al., 2023): moves away from another prompt's logits.

callwright serve --processor examples/guidance.py:GUIDANCE
{"processors": {"guidance": {"scale": 1.5}}, "coupled_prompts": ["A negative prompt"]}

In Python, give the request `coupled=[Request(negative_prompt)]`. With another adapter or steering
vector in that one, this is contrastive decoding.
"""

import jax

from callwright.sampling import Context, Processor


def step(logits: jax.Array, context: Context) -> jax.Array:
    assert context.coupled is not None
    negative = context.coupled[0]
    return negative + context.settings["scale"] * (logits - negative)


GUIDANCE = Processor(name="guidance", settings={"scale": 1.5}, step=step, coupled=1)
