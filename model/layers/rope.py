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
    size: int
    """How many of a head's first values are turned."""
    yarn: Yarn | None = None
    sections: tuple[int, ...] = ()
    """For interleaved M-RoPE: how many planes follow time, rows and columns."""


def rotation(config: RotaryConfig, places: jax.Array) -> jax.Array:
    """Cosines and sines [2, tokens, 1, size / 2], for places [tokens] or [3, tokens]."""
    places = places[:, None] if places.ndim == 1 else places[_axis_of_plane(config)].T
    angles = places[:, None].astype(jnp.float32) * _frequencies(config)
    amplitude = config.yarn.amplitude if config.yarn else 1.0
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * amplitude


def _axis_of_plane(config: RotaryConfig) -> np.ndarray:
    """The axes take turns, until rows and columns have had their share."""
    turn, axis = np.divmod(np.arange(config.size // 2), 3)
    return np.where(turn < np.array(config.sections)[axis], axis, 0)


def _frequencies(config: RotaryConfig) -> np.ndarray:
    planes = np.arange(config.size // 2)
    frequencies = config.theta ** (-2 * planes / config.size)
    if (yarn := config.yarn) is None:
        return np.asarray(frequencies, np.float32)

    def plane_with(turns: float) -> float:
        """The plane that turns this many times over the original context."""
        return config.size / 2 * math.log(yarn.original_context / (math.tau * turns), config.theta)

    # Fast planes keep their speed, slow ones are slowed by the whole factor, and a ramp joins them.
    first, last = plane_with(yarn.beta_fast), plane_with(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.size - 1)
    slowed = np.clip((planes - first) / (last - first or 1e-3), 0, 1)
    return np.asarray(frequencies * (1 - slowed + slowed / yarn.factor), np.float32)
