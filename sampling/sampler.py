"""One sampling step. A row's tokens depend on that row's inputs alone."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.sampling.filters import penalize, truncate
from callwright.sampling.mask import Mask, unpack_mask
from callwright.sampling.processors import Processor, apply_processor, observe_token
from callwright.sampling.spans import Array, fire
from callwright.sampling.state import Settings, State


class Choice(NamedTuple):
    tokens: jax.Array  # [rows, MAX_SPAN_TOKENS] the token that was drawn, or a span
    length: jax.Array
    is_span: jax.Array
    has_failed: jax.Array  # the logits had a NaN, or left no token to draw


def sample(
    logits: jax.Array,
    state: State,
    settings: Settings,
    mask: Mask,
    processors: Sequence[Processor] = (),
) -> tuple[Choice, State]:
    """Choose what follows logits [rows, vocabulary].

    The new state includes a drawn token. It does not include a span: as with any injected text,
    `observe` adds that once the constraint has read it.
    """
    logits = penalize(logits, state, settings)
    logits = jnp.where(unpack_mask(mask.tokens, logits.shape[1]), logits, -jnp.inf)
    processed = dict(state.processors)
    for one in processors:
        logits, processed[one.name] = apply_processor(
            one, logits, processed[one.name], settings.processors[one.name]
        )

    greedy = jnp.argmax(logits, axis=-1)
    is_random = settings.temperature > 0
    drawn = lax.cond(
        is_random.any(),
        lambda: jnp.where(is_random, _draw(logits, state, settings), greedy),
        lambda: greedy,
    )

    is_end = (drawn[:, None] == settings.end_tokens).any(-1)
    span, spans = fire(settings.spans, state.spans, mask.spans, state.step, drawn, is_end)
    is_span, entry = span >= 0, (jnp.arange(len(logits)), span)
    choice = Choice(
        jnp.where(is_span[:, None], jnp.asarray(settings.spans.tokens)[entry], drawn[:, None]),
        jnp.where(is_span, jnp.asarray(settings.spans.length)[entry], 1),
        is_span,
        ~is_span & ~(jnp.take_along_axis(logits, greedy[:, None], -1)[:, 0] > -jnp.inf),
    )
    state = state._replace(spans=spans, processors=processed)
    return choice, _add_token(state, settings, drawn, ~is_span, processors)


def observe(
    state: State,
    settings: Settings,
    tokens: Array,
    counts: Array,
    processors: Sequence[Processor] = (),
) -> State:
    """Add injected tokens to the state: the first `counts` [rows] of `tokens` [rows, any]."""

    def add(index: jax.Array, state: State) -> State:
        column = jnp.asarray(tokens)[:, index]
        return _add_token(state, settings, column, index < counts, processors)

    result: State = lax.fori_loop(0, counts.max(), add, state)
    return result


def _add_token(
    state: State,
    settings: Settings,
    tokens: jax.Array,
    rows: jax.Array,
    processors: Sequence[Processor],
) -> State:
    counts = jnp.asarray(state.output_counts).at[jnp.arange(len(tokens)), tokens].add(rows)
    is_due = state.spans.is_due | (rows[:, None] & (settings.spans.after == tokens[:, None]))
    return state._replace(
        step=state.step + rows,
        output_counts=counts,
        spans=state.spans._replace(is_due=is_due),
        processors={
            one.name: observe_token(
                one, state.processors[one.name], tokens, settings.processors[one.name], rows
            )
            for one in processors
        },
    )


def _draw(logits: jax.Array, state: State, settings: Settings) -> jax.Array:
    # With the maximum at 0, a tiny temperature sends the rest to -inf and nothing to +inf.
    temperature = jnp.maximum(settings.temperature, 1e-20)[:, None]
    logits = truncate((logits - logits.max(-1, keepdims=True)) / temperature, settings)
    keys = jax.random.wrap_key_data(jnp.asarray(settings.key), impl="threefry2x32")
    return jax.vmap(jax.random.categorical)(jax.vmap(jax.random.fold_in)(keys, state.step), logits)
