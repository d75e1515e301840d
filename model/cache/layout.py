"""The shapes of a model's cache, and how it is sharded."""

from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import DTypeLike

from callwright.kernels_pallas.common.weight import round_up
from callwright.kernels_pallas.paged_attention import FP8_BITS, KVPages
from callwright.kernels_pallas.registry import Kernels
from callwright.model.cache.state import Cache, IndexPages, Recurrent
from callwright.model.transformer import Transformer


def empty_cache(
    model: Transformer, kernels: Kernels, page_count: int, slot_count: int = 0
) -> Cache:
    """One device's shard of the cache, filled with zeros."""
    config, precision, attention = model.config, model.precision, kernels.paged_attention
    layer_count = len(config.attention_layers)

    def pages(rows: int, width: int, dtype: DTypeLike, layers: int = layer_count) -> jax.Array:
        return jnp.zeros((layers, page_count, rows, width), dtype)

    width = model.attention.kv_heads.local * round_up(config.head_size, attention.head_alignment)
    page = attention.page_size, width, FP8_BITS if precision.has_fp8_cache else precision.dtype
    index = None
    if indexer := config.indexer:
        rows = attention.page_size, attention.page_size // indexer.group_size
        index = IndexPages(*(pages(count, indexer.head_size, precision.dtype) for count in rows))
    recurrent = _empty_recurrent(model, kernels, slot_count)
    drafter = KVPages(pages(*page, 1), pages(*page, 1)) if config.has_drafter else None
    return Cache(KVPages(pages(*page), pages(*page)), index, recurrent, drafter)


def cache_specs(model: Transformer) -> Any:
    """A `Cache` of partition specs. Each head's state is on the device that has its weights."""
    heads, config = model.partition.mesh_axes("heads") or None, model.config
    ranks = "expert" if model.partition.is_data_parallel else None
    last_axis: Any = PartitionSpec(None, ranks, None, heads)
    third_axis: Any = PartitionSpec(None, ranks, heads)
    whole: Any = PartitionSpec(None, ranks)
    pages = KVPages(last_axis, last_axis)
    index = IndexPages(whole, whole) if config.indexer else None
    state = Recurrent(third_axis, third_axis, whole if config.ngrams else None)
    recurrent = state if config.delta else None
    return Cache(pages, index, recurrent, pages if config.has_drafter else None)


def page_and_slot_bytes(model: Transformer, kernels: Kernels) -> tuple[int, int]:
    """The bytes that one page and one recurrent slot take on one device."""

    def size(tree: Any) -> int:
        return sum(part.size * part.dtype.itemsize for part in jax.tree.leaves(tree))

    cache = jax.eval_shape(lambda: empty_cache(model, kernels, 1, 1))
    return size(cache._replace(recurrent=None)), size(cache.recurrent)


def _empty_recurrent(model: Transformer, kernels: Kernels, slot_count: int) -> Recurrent | None:
    if (net := model.delta) is None or (kernel := kernels.gated_delta) is None:
        return None
    config, delta, dtype = model.config, net.config, model.precision.dtype
    sizes = (round_up(size, kernel.head_alignment) for size in (delta.value_size, delta.key_size))
    ngram_inputs = None
    if (ngrams := config.ngrams) and config.streams:
        window = (ngrams.taps - 1) * ngrams.longest * config.streams.count * config.hidden_size
        ngram_inputs = jnp.zeros((len(ngrams.layers), slot_count, window), dtype)
    slots = len(delta.layers), slot_count
    matrices = jnp.zeros((*slots, net.heads.local, *sizes), jnp.float32)
    delta_inputs = jnp.zeros((*slots, (delta.taps - 1) * net.qkv.outputs.local), dtype)
    return Recurrent(matrices, delta_inputs, ngram_inputs)
