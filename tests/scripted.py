"""A processor that makes any model want a given text, as far as the constraint lets it."""

import jax.numpy as jnp
import numpy as np

from callwright.sampling import Processor

LONGEST = 2048


def _apply(logits, place, settings):
    """Want the next token of the script that is allowed, and skip those before it."""
    script = settings["tokens"]
    is_possible = (jnp.arange(LONGEST) >= place) & (script >= 0) & jnp.isfinite(logits[script])
    found = jnp.argmax(is_possible)
    logits = logits.at[script[found]].add(1e4 * is_possible.any())
    return logits, jnp.where(is_possible.any(), found, place)


def _observe(place, token, settings):
    script = settings["tokens"]
    return place + ((script[place] == token) & (script[place + 1] >= 0))


SCRIPT = Processor(
    name="script",
    settings={"tokens": np.full(LONGEST, -1)},
    state=0,
    apply=_apply,
    observe=_observe,
)


def wanting(tokenizer, text):
    """The `processors` of a request whose model wants to write the text, and then to stop."""
    return {"script": {"tokens": tokenizer.encode(text + "<|im_end|>")}}
