"""The sampler's inputs as arrays. Every field has a leading axis of rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from callwright.sampling.context import NO_TOKEN
from callwright.sampling.params import SamplingParams
from callwright.sampling.processors import (
    Processor,
    ProcessorSettings,
    make_processor_settings,
    make_processor_state,
)
from callwright.sampling.spans import (
    Array,
    SpanState,
    SpanTable,
    make_span_state,
    make_span_table,
)


class SamplerSettings(NamedTuple):
    """What stays fixed for a request. Settings are data, so no request compiles anything."""

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    presence_penalty: Array
    frequency_penalty: Array
    repetition_penalty: Array
    logit_bias: Array  # [rows, vocabulary]
    key: Array  # [rows, 2] threefry key data
    end_tokens: Array  # [rows, any]
    spans: SpanTable
    processors: dict[str, ProcessorSettings]


class SamplerState(NamedTuple):
    """What each output token changes."""

    step: Array  # output tokens so far
    output_counts: Array  # [rows, vocabulary]
    in_prompt: Array  # [rows, vocabulary]
    spans: SpanState
    processors: dict[str, Any]
    tokens: Array | None = None  # [rows, most tokens] kept only for a processor that has a `step`
    prompt_length: Array | None = None

    @property
    def position(self) -> Array:
        """[rows]: where in `tokens` the next one goes."""
        assert self.prompt_length is not None
        return self.prompt_length + self.step


def make_settings(
    params: SamplingParams,
    seed: int,
    vocabulary_size: int,
    *,
    end_tokens: Sequence[int] = (),
    processors: Sequence[Processor] = (),
) -> SamplerSettings:
    """One row of settings."""
    bias = np.zeros((1, vocabulary_size), np.float32)
    bias[0, list(params.logit_bias)] = list(params.logit_bias.values())
    top_k = params.top_k if 0 < params.top_k < vocabulary_size else 0
    return SamplerSettings(
        temperature=np.array([params.temperature], np.float32),
        top_k=np.array([top_k], np.int32),
        top_p=np.array([params.top_p], np.float32),
        min_p=np.array([params.min_p], np.float32),
        presence_penalty=np.array([params.presence_penalty], np.float32),
        frequency_penalty=np.array([params.frequency_penalty], np.float32),
        repetition_penalty=np.array([params.repetition_penalty], np.float32),
        logit_bias=bias,
        key=key_of(seed),
        end_tokens=np.array([[-1, *end_tokens]], np.int32),  # never an empty array
        spans=make_span_table(params.spans),
        processors={one.name: make_processor_settings(one, params) for one in processors},
    )


def make_state(
    prompt: Sequence[int],
    vocabulary_size: int,
    *,
    processors: Sequence[Processor] = (),
    max_length: int = 4096,
) -> SamplerState:
    """One row of state, before any output. `max_length` is the size of a `Context`'s tokens."""
    tokens = np.array(prompt, np.int32)
    state = SamplerState(
        step=np.zeros(1, np.int32),
        output_counts=np.zeros((1, vocabulary_size), np.int32),
        in_prompt=np.bincount(tokens, minlength=vocabulary_size)[None] > 0,
        spans=make_span_state(),
        processors={one.name: make_processor_state(one) for one in processors},
    )
    if not any(one.step for one in processors):
        return state
    if len(tokens) > max_length:
        raise ValueError(f"the prompt has {len(tokens)} tokens, but max_length is {max_length}")
    padded = np.pad(tokens, (0, max_length - len(tokens)), constant_values=NO_TOKEN)
    return state._replace(tokens=padded[None], prompt_length=np.array([len(tokens)], np.int32))


def key_of(seed: int) -> np.ndarray:
    """One row of `SamplerSettings.key`."""
    return np.array([divmod(seed % 2**64, 2**32)], np.uint32)


def step_keys(settings: SamplerSettings, state: SamplerState) -> jax.Array:
    """[rows]: the keys of the next draw, which follow from the seed and the output's length."""
    keys = jax.random.wrap_key_data(jnp.asarray(settings.key), impl="threefry2x32")
    return jax.vmap(jax.random.fold_in)(keys, state.step)
