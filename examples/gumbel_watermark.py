"""A watermark (Aaronson, 2022) that draws with noise which a key and the last tokens decide.

callwright serve --processor examples/gumbel_watermark.py:GUMBEL
{"processors": {"gumbel": {"key": 1234}}}
"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from callwright.sampling import Context, Processor, Result

WINDOW = 3


def uniforms(key: Any, window: Any, size: int) -> jax.Array:
    own = functools.reduce(jax.random.fold_in, window, jax.random.key(key))
    return jax.random.uniform(own, (size,), minval=1e-9)


def step(logits: jax.Array, context: Context) -> Result:
    noise = uniforms(context.settings["key"], context.last(WINDOW), len(logits))
    return Result(token=jnp.argmax(logits - jnp.log(-jnp.log(noise))))


def p_value(tokens: Sequence[int], key: int, vocabulary_size: int) -> float:
    """The chance that text with no watermark would score as high. A repeat counts once."""
    runs = {tuple(tokens[end - WINDOW : end + 1]) for end in range(WINDOW, len(tokens))}
    drawn = jnp.array([uniforms(key, run[:-1], vocabulary_size)[run[-1]] for run in runs])
    return float(jax.scipy.special.gammaincc(len(runs), -jnp.log1p(-drawn).sum()))


GUMBEL = Processor(name="gumbel", settings={"key": 0}, step=step, stage="after")
