"""The sampler's inputs as arrays. Every field has a leading axis of rows."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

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
        key=np.array([divmod(seed % 2**64, 2**32)], np.uint32),
        end_tokens=np.array([[-1, *end_tokens]], np.int32),  # never an empty array
        spans=make_span_table(params.spans),
        processors={
            one.name: make_processor_settings(one, params.processors.get(one.name))
            for one in processors
        },
    )


def make_state(
    prompt: Sequence[int], vocabulary_size: int, *, processors: Sequence[Processor] = ()
) -> SamplerState:
    """One row of state, before any output."""
    return SamplerState(
        step=np.zeros(1, np.int32),
        output_counts=np.zeros((1, vocabulary_size), np.int32),
        in_prompt=np.bincount(np.array(prompt, np.int32), minlength=vocabulary_size)[None] > 0,
        spans=make_span_state(),
        processors={one.name: make_processor_state(one) for one in processors},
    )
