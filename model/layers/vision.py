"""The vision tower: a ViT that turns an image's patches into embeddings for the decoder."""

import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import lax
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.precision import einsum
from callwright.kernels_pallas.gated_attention.reference import rotate
from callwright.model.config import VisionConfig
from callwright.model.layers.linear import Dense
from callwright.model.layers.rope import RotaryConfig, rotation
from callwright.model.sharding.parameters import parameter

_COLOURS = 3
_QUERIES_AT_ONCE = 256


class Patches(NamedTuple):
    """The patches of one token are adjacent, and padding comes after the image's patches."""

    pixels: jax.Array | np.ndarray  # [patches, colours * frames * patch size ** 2], normalized
    places: jax.Array | np.ndarray  # [patches, 2] row and column
    grid: jax.Array | np.ndarray  # [2] how many rows and columns there are


def cut_patches(pixels: np.ndarray, config: VisionConfig, token_count: int) -> Patches:
    """Cut [(frames,) height, width, colours] into patches, padded to `token_count` tokens."""
    # A still image is a video whose frames are all the same.
    pixels = np.broadcast_to(pixels, (config.frames_per_patch, *pixels.shape[-3:]))
    size, merge = config.patch_size, config.merge_size
    rows, columns = pixels.shape[1] // size, pixels.shape[2] // size

    def in_token_order(per_patch: np.ndarray) -> np.ndarray:
        blocks = per_patch.reshape(rows // merge, merge, columns // merge, merge, -1).swapaxes(1, 2)
        flat = blocks.reshape(rows * columns, -1)
        return np.pad(flat, [(0, token_count * merge**2 - len(flat)), (0, 0)])

    patches = pixels.reshape(-1, rows, size, columns, size, _COLOURS).transpose(1, 3, 5, 0, 2, 4)
    return Patches(
        in_token_order(patches),
        in_token_order(np.indices((rows, columns), np.int32).transpose(1, 2, 0)),
        np.array([rows, columns], np.int32),
    )


def estimated_scratch(config: VisionConfig, tokens: int) -> int:
    """The bytes for encoding an image: a few queries' scores and weights, and the activations."""
    per_patch = 6 * _QUERIES_AT_ONCE * config.heads + 16 * config.hidden_size
    return tokens * config.merge_size**2 * per_patch


class LayerNorm(nnx.Module):
    def __init__(self, layers: int, size: int) -> None:
        self.scale = parameter(layers, size)
        self.bias = parameter(layers, size)

    @jax.named_scope("layer_norm")
    def __call__(self, x: jax.Array, layer: jax.Array | int) -> jax.Array:  # [patches, size]
        x -= x.mean(-1, keepdims=True)
        x *= lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + 1e-6)
        return x * self.scale[...][layer] + self.bias[...][layer]


class Merger(nnx.Module):
    """Joins a token's patches, and projects them to the decoder's width."""

    def __init__(
        self, config: VisionConfig, layers: int, outputs: int, dtype: DTypeLike, norms_joined: bool
    ) -> None:
        self.width = width = config.hidden_size * config.merge_size**2
        self.norm = LayerNorm(layers, width if norms_joined else config.hidden_size)
        self.up = Dense(layers, width, width, dtype, bias=True)
        self.down = Dense(layers, outputs, width, dtype, bias=True)

    @jax.named_scope("patch_merger")
    def __call__(self, x: jax.Array, layer: int) -> jax.Array:  # [patches, in] -> [tokens, out]
        x = self.norm(x.reshape(-1, self.norm.scale.shape[1]), layer).reshape(-1, self.width)
        return self.down(jax.nn.gelu(self.up(x, layer), approximate=False), layer)


class VisionTower(nnx.Module):
    """It is never quantized, since it is about 1% of the model and runs once for an image."""

    def __init__(self, config: VisionConfig, outputs: int, dtype: DTypeLike) -> None:
        layers, hidden = config.layer_count, config.hidden_size
        self.config, self.dtype = config, dtype
        patch_inputs = _COLOURS * config.frames_per_patch * config.patch_size**2
        self.embedding = Dense(1, hidden, patch_inputs, dtype, bias=True)
        self.positions = parameter(1, config.position_count, hidden)
        self.attention_norm, self.mlp_norm = LayerNorm(layers, hidden), LayerNorm(layers, hidden)
        self.qkv = Dense(layers, 3 * hidden, hidden, dtype, bias=True)
        self.output = Dense(layers, hidden, hidden, dtype, bias=True)
        self.up = Dense(layers, config.mlp_width, hidden, dtype, bias=True)
        self.down = Dense(layers, hidden, config.mlp_width, dtype, bias=True)
        self.merger = Merger(config, 1, outputs, dtype, norms_joined=False)
        deep = len(config.deep_layers)
        self.deep_mergers = (
            Merger(config, deep, outputs, dtype, norms_joined=True) if deep else None
        )

    @jax.named_scope("vision_tower")
    def __call__(self, patches: Patches) -> jax.Array:  # [1 + deep layers, tokens, outputs]
        config, (pixels, places, grid) = self.config, map(jnp.asarray, patches)
        x = self.embedding(pixels, 0) + self._positions(places, grid)
        half = RotaryConfig(10_000.0, config.hidden_size // config.heads // 2)
        turns = jnp.concatenate([rotation(half, axis) for axis in places.T], axis=-1)
        is_real = jnp.arange(len(x)) < grid.prod()

        def run_layer(layer: jax.Array, carry: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            x, tapped = carry
            x += self._attend(self.attention_norm(x, layer), turns, is_real, layer)
            x += self.down(jax.nn.gelu(self.up(self.mlp_norm(x, layer), layer)), layer)
            is_tapped = jnp.array(config.deep_layers, int) == layer
            return x, jnp.where(is_tapped[:, None, None], x, tapped)

        tapped = jnp.zeros((len(config.deep_layers), *x.shape))
        x, tapped = lax.fori_loop(0, config.layer_count, run_layer, (x, tapped))
        features = [self.merger(x, 0)]
        if self.deep_mergers is not None:
            features += (self.deep_mergers(one, index) for index, one in enumerate(tapped))
        return jnp.stack(features).astype(self.dtype)

    def _positions(self, places: jax.Array, grid: jax.Array) -> jax.Array:
        """Interpolate the learned square grid of position embeddings to the image's size."""
        side = math.isqrt(self.config.position_count)
        table = self.positions[...].reshape(side, side, -1)
        exact = places * (side - 1) / jnp.maximum(grid - 1, 1)
        total = jnp.zeros((len(places), table.shape[-1]))
        for corner in np.ndindex(2, 2):
            nearby = exact.astype(int) + np.array(corner)
            weights = (1 - jnp.abs(exact - nearby)).prod(-1, keepdims=True)
            total += weights * table[tuple(jnp.minimum(nearby, side - 1).T)]
        return total

    def _attend(
        self, x: jax.Array, turns: jax.Array, is_real: jax.Array, layer: jax.Array
    ) -> jax.Array:
        qkv = self.qkv(x, layer).reshape(len(x), 3, self.config.heads, -1).swapaxes(0, 1)
        queries, keys = (rotate(one, turns).astype(self.dtype) for one in qkv[:2])
        values = qkv[2].astype(self.dtype)

        def attend(query: jax.Array) -> jax.Array:
            scores = einsum("hd,khd->hk", query, keys) * query.shape[-1] ** -0.5
            weights = jax.nn.softmax(scores, where=is_real).astype(self.dtype)
            return einsum("hk,khd->hd", weights, values)

        mixed = lax.map(attend, queries, batch_size=min(_QUERIES_AT_ONCE, len(x)))
        return self.output(mixed.reshape(x.shape), layer)
