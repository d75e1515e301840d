"""Rotary position embeddings (RoPE), with YaRN (Peng et al., 2023) for longer contexts."""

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
    size: int  # how many of each head's leading dimensions are rotated
    yarn: Yarn | None = None
    sections: tuple[int, ...] = ()  # how many frequencies M-RoPE gives to time, rows and columns


@jax.named_scope("rope")
def rotation(
    config: RotaryConfig,
    places: jax.Array,  # [tokens] positions, or [3, tokens] for M-RoPE
) -> jax.Array:  # [2, tokens, 1, size / 2] cosines and sines
    places = places[:, None] if places.ndim == 1 else places[_axis_of_plane(config)].T
    angles = places[:, None].astype(jnp.float32) * _frequencies(config)
    amplitude = config.yarn.amplitude if config.yarn else 1.0
    return jnp.stack([jnp.cos(angles), jnp.sin(angles)]) * amplitude


def _axis_of_plane(config: RotaryConfig) -> np.ndarray:
    """Frequencies cycle through time, row and column. Those past a section's end use time."""
    turn, axis = np.divmod(np.arange(config.size // 2), 3)
    return np.where(turn < np.array(config.sections)[axis], axis, 0)


def _frequencies(config: RotaryConfig) -> np.ndarray:
    planes = np.arange(config.size // 2)
    frequencies = config.theta ** (-2 * planes / config.size)
    if (yarn := config.yarn) is None:
        return np.asarray(frequencies, np.float32)

    def plane_with(turns: float) -> float:
        """The index of the frequency that makes this many turns over the original context."""
        return config.size / 2 * math.log(yarn.original_context / (math.tau * turns), config.theta)

    # High frequencies are kept, low ones are divided by the factor, and a ramp joins the two.
    first, last = plane_with(yarn.beta_fast), plane_with(yarn.beta_slow)
    if yarn.truncate:
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, config.size - 1)
    slowed = np.clip((planes - first) / (last - first or 1e-3), 0, 1)
    return np.asarray(frequencies * (1 - slowed + slowed / yarn.factor), np.float32)
