"""What a processor's `step` is given, and what it gives back. Both are for one request."""

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

NO_TOKEN = -1


class Phase(enum.IntEnum):
    """Where in a reply the next token will stand."""

    PROSE = 0
    REASONING = 1
    CALL = 2
    """In a call's markup, such as a tag or an argument's key."""
    NAME = 3
    """In the name of the tool that is called."""
    VALUE = 4
    """In an argument's value."""


@dataclass(frozen=True, kw_only=True)
class Context:
    tokens: jax.Array
    """int32 [the engine's context]: the prompt, the output so far, and then -1."""
    prompt_length: jax.Array
    position: jax.Array
    """Where in `tokens` the next token will go."""
    key: jax.Array
    """A random key that follows from the request's seed, the position and the processor's name."""
    phase: jax.Array
    state: Any
    settings: Mapping[str, Any]
    hidden: jax.Array | None
    """float32 [hidden size], at the last token, for a processor that has a `hidden_layer`."""
    coupled: jax.Array | None
    """[the processor's `coupled`, vocabulary]: the model's logits for the coupled requests."""

    @property
    def output_length(self) -> jax.Array:
        return self.position - self.prompt_length

    def last(self, count: int) -> jax.Array:
        """The last tokens [count], after as many -1 as are needed."""
        places = self.position - count + jnp.arange(count)
        return jnp.where(places >= 0, self.tokens[places], NO_TOKEN)


@dataclass(frozen=True)
class Result:
    """A field that is left out changes nothing."""

    logits: ArrayLike | None = None
    state: Any = field(default=None, kw_only=True)
    token: ArrayLike = field(default=NO_TOKEN, kw_only=True)
    """Replaces the draw, unless it is -1 or a forbidden token."""
    end: ArrayLike = field(default=False, kw_only=True)
    """Ends the request after this step's token."""
    span: ArrayLike = field(default=False, kw_only=True)
    """Fires the request's span whose trigger is `ByProcessor`: True for the first, or an index."""
    values: Mapping[str, ArrayLike] = field(default_factory=dict, kw_only=True)
    """Numbers that come back with this step's token."""
