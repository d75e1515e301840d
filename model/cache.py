"""Everything a sequence leaves on the device between steps, as one donated pytree."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from callwright.kernels_pallas.kernels import AttentionKernel
from callwright.kernels_pallas.paged_attention import KVPages, TokenLayout
from callwright.kernels_pallas.weight import round_up
from callwright.model.config import ModelConfig


class Cache(NamedTuple):
    """A field for each kind of layer that keeps state."""

    attention: KVPages


def empty_cache(
    config: ModelConfig, dtype: DTypeLike, kernel: AttentionKernel, page_count: int
) -> Cache:
    width = config.kv_heads * round_up(config.head_size, kernel.head_alignment)
    shape = (config.layer_count, page_count, kernel.page_size, width)
    return Cache(KVPages(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)))


def page_bytes(config: ModelConfig, dtype: DTypeLike, kernel: AttentionKernel) -> int:
    one_page = jax.eval_shape(lambda: empty_cache(config, dtype, kernel, 1))
    return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(one_page))


def write_tokens(
    pages: KVPages, layer: jax.Array, layout: TokenLayout, keys: jax.Array, values: jax.Array
) -> KVPages:
    """Store keys and values [tokens, KV heads, head size]. Padding is dropped."""
    _, page_count, page_size, width = pages.keys.shape
    entries, offsets = jnp.divmod(layout.positions, page_size)
    page = layout.page_table.at[layout.sequences, entries].get(mode="fill", fill_value=page_count)
    return KVPages(
        *(
            part.at[layer, page, offsets].set(new.reshape(-1, width), mode="drop")
            for part, new in zip(pages, (keys, values), strict=True)
        )
    )
