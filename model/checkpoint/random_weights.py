"""Makes random weights on the devices, so that a real model can be timed with no download."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.encodings import LEVELS
from callwright.kernels_pallas.common.weight import WeightFormat
from callwright.model.layers.linear import linears_of
from callwright.model.layers.rms_norm import RMSNorm
from callwright.model.sharding import parameters
from callwright.model.transformer import Transformer

_LIKE_FP8 = -100, 100  # levels with the same standard deviation as random bytes in fp8
_INT8_SPREAD = 74
# Layers add little to a token's embedding. If they added much, all tokens would come to look
# alike, and pick the same few experts.
_GAIN = 0.3


def with_random_weights(model: Transformer, mesh: Mesh) -> Transformer:
    """Each float array is a mean plus noise, and each packed array is random bytes."""
    recipes: dict[int, tuple[float, float]] = {}
    for linear in linears_of(model).values():
        spread = 1 if linear is model.embedding else _GAIN * linear.inputs.size**-0.5
        for stack in linear.stacks:
            own = _recipes(stack.format, spread)
            recipes |= {id(part): own[name] for name, part in stack.parts.items()}
    for norm in parameters.find_nodes(model, RMSNorm).values():
        recipes[id(norm.scale)] = 1 - norm.offset, 0
    pairs = []
    for seed, parameter in enumerate(parameters.parameters_of(model).values()):
        shape, dtype = parameters.parts_together(parameter), parameter.get_value().dtype
        sharding = NamedSharding(mesh, parameters.partition_spec(parameter))
        make = jax.jit(functools.partial(_noise, shape, dtype), out_shardings=sharding)
        array = make(seed, *recipes.get(id(parameter), (0, shape[-1] ** -0.5)))
        array = jax.device_put(array, parameters.sharding_of(parameter, mesh))
        pairs.append((parameter, parameter.replace(array)))
    return parameters.replace_nodes(model, pairs)


def _recipes(stored: WeightFormat, spread: float) -> dict[str, tuple[float, float]]:
    """The mean and the spread of each part, for weights that have this spread around zero."""
    levels = np.array(stored.codebook or tuple(LEVELS.get(stored.encoding, _LIKE_FP8)))
    scale = spread / levels.std()
    inner = _INT8_SPREAD if stored.scale_dtype == "int8" else 1  # int8 scales are random bytes
    return {
        "values": (0, spread),
        "high_bits": (0, 0),
        "scales": (1 if stored.has_super_scales else scale, 0),
        "zero_points": (levels.mean(), 0),
        "minima": (scale * levels.mean(), 0),
        "super_scales": (scale / inner, 0),
        "super_minima": (scale / inner, 0),
    }


def _noise(
    shape: tuple[int, ...], dtype: DTypeLike, seed: jax.Array, mean: jax.Array, spread: jax.Array
) -> jax.Array:
    """A hash of each index. Unlike `jax.random`, it needs no memory beyond its result."""
    bits = seed.astype(jnp.uint32)
    for axis in range(len(shape)):
        bits = (bits + lax.broadcasted_iota(jnp.uint32, shape, axis)) * jnp.uint32(0x9E3779B1)
        bits = (bits ^ bits >> 15) * jnp.uint32(0x85EBCA6B)
        bits ^= bits >> 13
    levels = (bits >> 24).astype(jnp.int32) - 128
    if dtype == jnp.int8:
        return jnp.where(levels & 0x7F == 0x7F, 0, levels).astype(dtype)  # 0x7F is NaN in fp8
    return (mean + spread * (levels + 0.5) / _INT8_SPREAD).astype(dtype)
