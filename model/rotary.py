"""Rotary position embeddings, with YaRN (Peng et al., 2023) for stretched contexts."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np


@dataclass(frozen=True, kw_only=True)
class Yarn:
    factor: float
    original_context: int
    amplitude: float
    beta_fast: float
    beta_slow: float
    truncate: bool


@dataclass(frozen=True)
class RotaryConfig:
    theta: float
    yarn: Yarn | None = None


def rotation(config: RotaryConfig, head_size: int, positions: jax.Array) -> jax.Array:
    """Cosines and sines [2, tokens, 1, head size / 2] for positions [tokens]."""
    angles = positions[:, None, None].astype(jnp.float32) * _frequencies(config, head_size)
    amplitude = config.yarn.amplitude if config.yarn else 1.0
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * amplitude


def rotate(heads: jax.Array, rotation: jax.Array) -> jax.Array:
    """Turn float32 [tokens, heads, head size]. Entry i of a head's two halves is one plane."""
    cos, sin = rotation
    first, second = jnp.split(heads, 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _frequencies(config: RotaryConfig, head_size: int) -> np.ndarray:
    planes = np.arange(head_size // 2)
    frequencies = config.theta ** (-2 * planes / head_size)
    if (yarn := config.yarn) is None:
        return np.asarray(frequencies, np.float32)

    def plane_with(turns: float) -> float:
        """The plane that turns this many times over the original context."""
        return head_size / 2 * math.log(yarn.original_context / (math.tau * turns), config.theta)

    # Fast planes keep their speed, slow ones are slowed by the whole factor, and a ramp joins them.
    first, last = plane_with(yarn.beta_fast), plane_with(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    slowed = np.clip((planes - first) / (last - first or 1e-3), 0, 1)
    return np.asarray(frequencies * (1 - slowed + slowed / yarn.factor), np.float32)
