"""A green-list watermark (Kirchenbauer et al., 2023): each token picks which to favour next.

callwright serve --processor examples/watermark.py:WATERMARK
{"processors": {"watermark": {"key": 1234}}}
"""

from collections.abc import Mapping
from typing import Any

import jax

from callwright.sampling import Processor


def green_list(previous: Any, size: int, key: Any, share: Any) -> jax.Array:
    """bool [size]. A detector needs only this: marked text has more than its share of green."""
    return jax.random.bernoulli(jax.random.fold_in(jax.random.key(key), previous), share, (size,))


def apply(logits: jax.Array, previous: Any, settings: Mapping[str, Any]) -> tuple[jax.Array, Any]:
    is_green = green_list(previous, len(logits), settings["key"], settings["share"])
    return logits + settings["bias"] * is_green, previous


WATERMARK = Processor(
    name="watermark",
    settings={"key": 0, "share": 0.25, "bias": 2.0},
    state=0,
    apply=apply,
    observe=lambda _previous, token, _settings: token,
)
