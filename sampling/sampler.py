"""One sampling step. A row's tokens depend on that row's inputs alone."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from callwright.sampling.blocks import BLOCKS, in_blocks, total
from callwright.sampling.context import NO_TOKEN
from callwright.sampling.filters import apply_top_k_top_p_min_p, penalize
from callwright.sampling.mask import Mask, unpack_mask
from callwright.sampling.processing import (
    Effects,
    ProcessorInputs,
    apply_processors,
    observe_token,
    step_processors,
)
from callwright.sampling.processors import Processor
from callwright.sampling.spans import Array, fire
from callwright.sampling.state import SamplerSettings, SamplerState, step_keys

_NO_INPUTS = ProcessorInputs()


class Drawn(NamedTuple):
    tokens: jax.Array  # [rows, MAX_SPAN_TOKENS] the token that was drawn, or a span
    length: jax.Array  # [rows]
    is_span: jax.Array  # [rows]
    has_failed: jax.Array  # [rows] the logits had a NaN, or left no token to draw
    logprob: jax.Array  # [rows] under the distribution that was sampled; 0 for a span
    logits: jax.Array  # [rows, vocabulary] as they were before temperature
    ends: jax.Array  # [rows] a processor ended the request
    values: dict[str, dict[str, jax.Array]]  # [rows], by processor and then by name


def sample(
    logits: jax.Array,  # [rows, vocabulary]
    state: SamplerState,
    settings: SamplerSettings,
    mask: Mask | None = None,
    processors: Sequence[Processor] = (),
    inputs: ProcessorInputs = _NO_INPUTS,
) -> tuple[Drawn, SamplerState]:
    """Draw the next token of each row, or the span that takes its place.

    The new state includes a drawn token. It does not include a span: as with any injected text,
    `observe` adds that once the constraint has read it.
    """
    mask = mask or Mask.of(np.ones(logits.shape, bool))
    raw, logits = logits, constrain(logits, state, settings, mask)
    logits, processed = apply_processors(logits, state.processors, settings, processors)
    state = state._replace(processors=processed)
    return choose(logits, raw, state, settings, mask, processors, inputs)


def constrain(
    logits: jax.Array, state: SamplerState, settings: SamplerSettings, mask: Mask
) -> jax.Array:
    logits = penalize(logits, state, settings)
    return jnp.where(unpack_mask(mask.tokens, logits.shape[1]), logits, -jnp.inf)


def _withhold(logits: jax.Array, raw: jax.Array, mask: Mask) -> jax.Array:
    """Forbid `mask.only_if_top`, unless the model or a processor puts it above every raw logit."""
    is_marked = jnp.arange(logits.shape[1]) == jnp.reshape(mask.only_if_top, (-1, 1))
    is_top = jnp.maximum(logits, raw) >= raw.max(-1, keepdims=True)
    return jnp.where(is_marked & ~is_top, -jnp.inf, logits)


def choose(
    logits: jax.Array,  # [rows, vocabulary] after the mask and the processors' `apply`
    raw: jax.Array,
    state: SamplerState,
    settings: SamplerSettings,
    mask: Mask,
    processors: Sequence[Processor],
    inputs: ProcessorInputs,
) -> tuple[Drawn, SamplerState]:
    """Run the processors' steps around the filters, draw, and let a span take the token's place."""
    rows, effects = jnp.arange(len(logits)), Effects.none(len(logits))
    logits, state, effects = step_processors(
        logits, state, settings, processors, "before", inputs, effects
    )
    logits = _withhold(logits, raw, mask)
    peaks = logits.max(-1)
    if any(one.step for one in processors):
        is_greedy, top = settings.temperature[:, None] <= 0, logits.argmax(-1, keepdims=True)
        is_dropped = is_greedy & (jnp.arange(logits.shape[1]) != top)
        filtered = jnp.where(is_dropped, -jnp.inf, _filtered(logits, peaks, settings))
        final, state, effects = step_processors(
            filtered, state, settings, processors, "after", inputs, effects
        )
        is_allowed = jnp.take_along_axis(logits, effects.token[:, None], 1)[:, 0] > -jnp.inf
        drawn, masses = _draw(final := final - final.max(-1, keepdims=True), state, settings)
        drawn = jnp.where(is_allowed & (effects.token >= 0), effects.token, drawn)
    else:
        # On a GPU, whatever is left outside the branch fuses with later work, and saves a launch.
        final = _scaled(logits, peaks, settings)
        drawn, masses = lax.cond(
            (settings.temperature > 0).any(),
            lambda: _draw(_filtered(logits, peaks, settings), state, settings),
            lambda: (jnp.argmax(logits, axis=-1), jnp.ones((len(logits), BLOCKS), logits.dtype)),
        )
    chosen = jnp.take_along_axis(final, drawn[:, None], 1, mode="promise_in_bounds")[:, 0]
    was_random = (settings.temperature > 0) & (chosen > -jnp.inf)  # a processor may pick any token
    logprob = jnp.where(was_random, chosen - jnp.log(total(masses)), 0)

    is_end = (drawn[:, None] == settings.end_tokens).any(-1)
    allowed = mask.spans & ~effects.withheld_spans
    span, spans = fire(settings.spans, state.spans, allowed, state.step, drawn, is_end)
    is_span, entry = span >= 0, (rows, span)
    choice = Drawn(
        jnp.where(is_span[:, None], jnp.asarray(settings.spans.tokens)[entry], drawn[:, None]),
        jnp.where(is_span, jnp.asarray(settings.spans.length)[entry], 1),
        is_span,
        ~is_span & ~jnp.isfinite(peaks),
        jnp.where(is_span, 0, logprob),
        logits,
        effects.ends,
        effects.values,
    )
    state, is_added = state._replace(spans=spans), ~(is_span | mask.only_proposes)
    return choice, _add_token(state, settings, drawn, is_added, processors)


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
    if state.tokens is not None:
        place = jnp.arange(len(tokens)), state.position
        history = jnp.asarray(state.tokens).at[place].set(jnp.where(rows, tokens, NO_TOKEN))
        state = state._replace(tokens=history)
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


def _scaled(logits: jax.Array, peaks: jax.Array, settings: SamplerSettings) -> jax.Array:
    # A tiny temperature sends the rest to -inf, and nothing to +inf.
    temperature = settings.temperature[:, None]
    return (logits - peaks[:, None]) / jnp.where(temperature > 0, temperature.clip(1e-20), 1)


def _filtered(logits: jax.Array, peaks: jax.Array, settings: SamplerSettings) -> jax.Array:
    """After temperature and truncation, with a largest of 0. A greedy row has neither."""
    scaled, is_random = _scaled(logits, peaks, settings), settings.temperature[:, None] > 0
    return jnp.where(is_random, apply_top_k_top_p_min_p(scaled, settings), scaled)


def _draw(
    logits: jax.Array,  # [rows, vocabulary] whose largest is 0
    state: SamplerState,
    settings: SamplerSettings,
) -> tuple[jax.Array, jax.Array]:
    """The Gumbel-max draw of `jax.random.categorical`, and the block sums of the probabilities."""
    is_random, keys = settings.temperature > 0, step_keys(settings, state)
    noise = jax.vmap(lambda key: jax.random.gumbel(key, logits.shape[1:], logits.dtype))(keys)
    drawn = jnp.argmax(jnp.where(is_random[:, None], noise + logits, logits), axis=-1)
    return drawn, in_blocks(jnp.exp(logits)).sum(-1)
