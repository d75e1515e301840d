"""One sampling step. A row's tokens depend on that row's inputs alone."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from callwright.sampling.filters import apply_top_k_top_p_min_p, penalize
from callwright.sampling.mask import Mask, unpack_mask
from callwright.sampling.processors import Processor, apply_processor, observe_token
from callwright.sampling.spans import Array, fire
from callwright.sampling.state import SamplerSettings, SamplerState


class Drawn(NamedTuple):
    tokens: jax.Array  # [rows, MAX_SPAN_TOKENS] the token that was drawn, or a span
    length: jax.Array  # [rows]
    is_span: jax.Array  # [rows]
    has_failed: jax.Array  # [rows] the logits had a NaN, or left no token to draw


def sample(
    logits: jax.Array,  # [rows, vocabulary]
    state: SamplerState,
    settings: SamplerSettings,
    mask: Mask,
    processors: Sequence[Processor] = (),
) -> tuple[Drawn, SamplerState]:
    """Draw the next token of each row, or the span that takes its place.

    The new state includes a drawn token. It does not include a span: as with any injected text,
    `observe` adds that once the constraint has read it.
    """
    raw, logits = logits, constrain(logits, state, settings, mask)
    logits, processed = process(logits, state.processors, settings, processors)
    logits = withhold(logits, raw, mask)
    return choose(logits, state._replace(processors=processed), settings, mask, processors)


def constrain(
    logits: jax.Array, state: SamplerState, settings: SamplerSettings, mask: Mask
) -> jax.Array:
    logits = penalize(logits, state, settings)
    return jnp.where(unpack_mask(mask.tokens, logits.shape[1]), logits, -jnp.inf)


def process(
    logits: jax.Array,  # [rows, vocabulary]
    states: dict[str, Any],
    settings: SamplerSettings,
    processors: Sequence[Processor],
    rows: jax.Array | bool = True,
) -> tuple[jax.Array, dict[str, Any]]:
    """Run the processors, in these rows."""
    states = dict(states)
    for one in processors:
        own = settings.processors[one.name]
        own = own._replace(is_on=own.is_on & rows)
        logits, states[one.name] = apply_processor(one, logits, states[one.name], own)
    return logits, states


def withhold(logits: jax.Array, raw: jax.Array, mask: Mask) -> jax.Array:
    """Forbid `mask.only_if_top`, unless the model or a processor puts it above every raw logit."""
    is_marked = jnp.arange(logits.shape[1]) == jnp.reshape(mask.only_if_top, (-1, 1))
    is_top = jnp.maximum(logits, raw) >= raw.max(-1, keepdims=True)
    return jnp.where(is_marked & ~is_top, -jnp.inf, logits)


def choose(
    logits: jax.Array,  # [rows, vocabulary]
    state: SamplerState,
    settings: SamplerSettings,
    mask: Mask,
    processors: Sequence[Processor],
) -> tuple[Drawn, SamplerState]:
    """Draw from the final logits, and let a span take the token's place."""
    peaks = logits.max(-1)
    drawn = lax.cond(
        (settings.temperature > 0).any(),
        lambda: _draw(logits - peaks[:, None], state, settings),
        lambda: jnp.argmax(logits, axis=-1),
    )

    is_end = (drawn[:, None] == settings.end_tokens).any(-1)
    span, spans = fire(settings.spans, state.spans, mask.spans, state.step, drawn, is_end)
    is_span, entry = span >= 0, (jnp.arange(len(logits)), span)
    choice = Drawn(
        jnp.where(is_span[:, None], jnp.asarray(settings.spans.tokens)[entry], drawn[:, None]),
        jnp.where(is_span, jnp.asarray(settings.spans.length)[entry], 1),
        is_span,
        ~is_span & ~jnp.isfinite(peaks),
    )
    state = state._replace(spans=spans)
    return choice, _add_token(state, settings, drawn, ~is_span, processors)


def observe(
    state: SamplerState,
    settings: SamplerSettings,
    tokens: Array,  # [rows, any]
    counts: Array,  # [rows]
    processors: Sequence[Processor] = (),
) -> SamplerState:
    """Add injected tokens to the state: the first `counts` of each row of `tokens`."""

    def add(index: jax.Array, state: SamplerState) -> SamplerState:
        column = jnp.asarray(tokens)[:, index]
        return _add_token(state, settings, column, index < counts, processors)

    result: SamplerState = lax.fori_loop(0, counts.max(), add, state)
    return result


def _add_token(
    state: SamplerState,
    settings: SamplerSettings,
    tokens: jax.Array,
    rows: jax.Array,
    processors: Sequence[Processor],
) -> SamplerState:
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


def _draw(logits: jax.Array, state: SamplerState, settings: SamplerSettings) -> jax.Array:
    """The Gumbel-max draw of `jax.random.categorical`, from logits whose largest is 0."""
    # A tiny temperature sends the rest to -inf, and nothing to +inf.
    temperature, is_random = settings.temperature[:, None], settings.temperature[:, None] > 0
    scaled = logits / jnp.where(is_random, jnp.maximum(temperature, 1e-20), 1)
    keys = jax.random.wrap_key_data(jnp.asarray(settings.key), impl="threefry2x32")
    keys = jax.vmap(jax.random.fold_in)(keys, state.step)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:], logits.dtype))(keys)
    return jnp.argmax(
        jnp.where(is_random, noise + apply_top_k_top_p_min_p(scaled, settings), scaled), axis=-1
    )
