"""Samples hotter where the model is unsure and colder where it is sure.

callwright serve --processor examples/entropy_sampler.py:ENTROPY
{"processors": {"entropy": {"coldest": 0.2, "hottest": 1.2}}, "temperature": 1}
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp

from callwright.sampling import Processor


def apply(logits: jax.Array, state: Any, settings: Mapping[str, Any]) -> tuple[jax.Array, Any]:
    entropy = jax.scipy.special.entr(jax.nn.softmax(logits)).sum()
    doubt = jnp.minimum(entropy / settings["nats"], 1)
    temperature = settings["coldest"] + doubt * (settings["hottest"] - settings["coldest"])
    return logits / jnp.maximum(temperature, 1e-4), state


ENTROPY = Processor(
    name="entropy",
    settings={"coldest": 0.3, "hottest": 1.2, "nats": 3.0},  # hottest from this entropy up
    apply=apply,
)
