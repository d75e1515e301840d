"""The sampler's inputs as arrays. Every field has a leading axis of rows."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np

from callwright.sampling.params import MAX_FORCED_TOKENS, SamplingParams

Array = jax.Array | np.ndarray


class Settings(NamedTuple):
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
    forced_tokens: Array  # [rows, MAX_FORCED_TOKENS]
    forced_length: Array


class State(NamedTuple):
    """What each sampled token changes."""

    step: Array  # tokens sampled so far
    output_counts: Array  # [rows, vocabulary]
    in_prompt: Array  # [rows, vocabulary]


def make_settings(params: SamplingParams, seed: int, vocabulary_size: int) -> Settings:
    """One row of settings."""
    bias = np.zeros((1, vocabulary_size), np.float32)
    bias[0, list(params.logit_bias)] = list(params.logit_bias.values())
    forced = np.zeros((1, MAX_FORCED_TOKENS), np.int32)
    forced[0, : len(params.forced_prefix)] = params.forced_prefix
    top_k = params.top_k if 0 < params.top_k < vocabulary_size else 0
    return Settings(
        temperature=np.array([params.temperature], np.float32),
        top_k=np.array([top_k], np.int32),
        top_p=np.array([params.top_p], np.float32),
        min_p=np.array([params.min_p], np.float32),
        presence_penalty=np.array([params.presence_penalty], np.float32),
        frequency_penalty=np.array([params.frequency_penalty], np.float32),
        repetition_penalty=np.array([params.repetition_penalty], np.float32),
        logit_bias=bias,
        key=np.array([divmod(seed % 2**64, 2**32)], np.uint32),
        forced_tokens=forced,
        forced_length=np.array([len(params.forced_prefix)], np.int32),
    )


def make_state(prompt: Sequence[int], output: Sequence[int], vocabulary_size: int) -> State:
    """One row of state. It follows from the tokens alone, so a preempted request can resume."""

    def count(tokens: Sequence[int]) -> np.ndarray:
        return np.bincount(np.array(tokens, np.int32), minlength=vocabulary_size)[None]

    return State(
        step=np.array([len(output)], np.int32),
        output_counts=count(output).astype(np.int32),
        in_prompt=count(prompt) > 0,
    )
