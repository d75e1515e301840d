"""One sampling step. A row's token depends on that row's inputs alone."""

import jax
import jax.numpy as jnp
from jax import lax

from callwright.sampling.filters import penalize, truncate
from callwright.sampling.mask import unpack_mask
from callwright.sampling.state import Settings, State


def sample(
    logits: jax.Array, state: State, settings: Settings, mask: jax.Array
) -> tuple[jax.Array, State]:
    """Choose a token [rows] from logits [rows, vocabulary], within a packed mask [rows, words]."""
    rows = jnp.arange(len(logits))
    logits = penalize(logits, state, settings)
    logits = jnp.where(unpack_mask(mask, logits.shape[1]), logits, -jnp.inf)

    greedy = jnp.argmax(logits, axis=-1)
    is_random = settings.temperature > 0
    chosen = lax.cond(
        is_random.any(),
        lambda: jnp.where(is_random, _draw(logits, state, settings), greedy),
        lambda: greedy,
    )
    forced = jnp.asarray(settings.forced_tokens).at[rows, state.step].get(mode="clip")
    tokens = jnp.where(state.step < settings.forced_length, forced, chosen)

    counts = jnp.asarray(state.output_counts).at[rows, tokens].add(1)
    return tokens, state._replace(step=state.step + 1, output_counts=counts)


def _draw(logits: jax.Array, state: State, settings: Settings) -> jax.Array:
    # With the maximum at 0, a tiny temperature sends the rest to -inf and nothing to +inf.
    temperature = jnp.maximum(settings.temperature, 1e-20)[:, None]
    logits = truncate((logits - logits.max(-1, keepdims=True)) / temperature, settings)
    keys = jax.random.wrap_key_data(jnp.asarray(settings.key), impl="threefry2x32")
    return jax.vmap(jax.random.categorical)(jax.vmap(jax.random.fold_in)(keys, state.step), logits)
