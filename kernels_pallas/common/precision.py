"""Keeps float32 products accurate on matrix units that would round their inputs."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike


def precision_for(dtype: DTypeLike) -> lax.Precision:
    return lax.Precision.HIGHEST if dtype == jnp.float32 else lax.Precision.DEFAULT


def dot_transposed(left: jax.Array, right: jax.Array) -> jax.Array:
    """[m, k] and [n, k] -> float32 [m, n]."""
    return lax.dot_general(
        left,
        right,
        (((1,), (1,)), ((), ())),
        precision=precision_for(left.dtype),
        preferred_element_type=jnp.float32,
    )


def einsum(pattern: str, left: jax.Array, right: jax.Array) -> jax.Array:
    precision = precision_for(left.dtype)
    return jnp.einsum(pattern, left, right, precision=precision, preferred_element_type=jnp.float32)


def term_count(dtype: DTypeLike) -> int:
    return 2 if dtype == jnp.float32 else 1


def bfloat16_terms(array: jax.Array, count: int) -> list[jax.Array]:
    """The array rounded to bfloat16 and, if `count` is 2, what that rounding lost.

    A GPU's tensor cores round float32 to TF32's 10 bits. Two bfloat16 terms for each operand,
    multiplied pairwise, keep 16.
    """
    if count == 1:
        return [array.astype(jnp.bfloat16)]
    # Rounded with a bit mask, because XLA may optimize away a cast to bfloat16 and back.
    bits = lax.bitcast_convert_type(array, jnp.int32)
    head = lax.bitcast_convert_type((bits + 0x8000) & -0x10000, jnp.float32)
    return [head.astype(jnp.bfloat16), (array - head).astype(jnp.bfloat16)]


@functools.cache
def cpu_multiplies_bfloat16() -> bool:
    """Whether XLA's matmul library will find instructions for it here."""
    info = Path("/proc/cpuinfo")
    return jax.__version_info__ >= (0, 12) and info.exists() and "avx512_bf16" in info.read_text()
