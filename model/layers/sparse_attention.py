"""Sparse attention: each token attends only to the groups of tokens that a small indexer picks.

While the context fits in the budget, every group is picked, so the dense kernel runs instead.
"""

import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax

from callwright.kernels_pallas.common.precision import einsum
from callwright.kernels_pallas.common.tile_loop import map_tiles
from callwright.kernels_pallas.common.tiling import tile_by_group
from callwright.kernels_pallas.common.weight import pad_axis
from callwright.kernels_pallas.gated_attention.reference import rotate
from callwright.kernels_pallas.paged_attention import KVPages, from_cache
from callwright.kernels_pallas.paged_attention.writing import page_of, write_tokens
from callwright.model.batch import Step
from callwright.model.cache.state import Cache, IndexPages
from callwright.model.config import IndexerConfig, ModelConfig, Precision
from callwright.model.layers.linear import Linear
from callwright.model.layers.rms_norm import RMSNorm
from callwright.model.layers.rope import rotation

_TOKENS_AT_ONCE = 16  # kept small, since each token gathers a budget of keys and values
_BUDGETS_PER_BLOCK = 4


class Indexer(nnx.Module):
    def __init__(self, model: ModelConfig, config: IndexerConfig, precision: Precision) -> None:
        layers, size = len(model.attention_layers), config.head_size
        self.model, self.config = model, config
        storage = precision.other_format, precision.dtype
        self.query_key = Linear(layers, (config.heads + 1) * size, model.hidden_size, *storage)
        self.query_norm = RMSNorm(layers, size, model.norm_epsilon, model.norm_offset)
        self.key_norm = RMSNorm(layers, size, model.norm_epsilon, model.norm_offset)

    @jax.named_scope("sparse_attention")
    def attend(
        self,
        x: jax.Array,  # [rows, hidden]
        queries: jax.Array,  # [rows, heads, head size]
        cache: Cache,  # already holds this step's keys and values
        layer: jax.Array,
        step: Step,
    ) -> tuple[jax.Array, Cache]:  # [rows, heads, head size]
        assert cache.indexer is not None
        config, layout = self.config, step.layout
        heads = self.query_key(x, layer, step).reshape(len(x), -1, config.head_size)
        index = self._cache_keys(heads[:, -1], cache.indexer, layer, step)
        probes = rotate(self.query_norm(heads[:, :-1], layer), step.rotation)

        def to_all() -> jax.Array:
            attend = step.kernels.paged_attention.run
            return attend(queries, cache.attention, layer, layout, self.model.attention_scale)

        def to_chosen() -> jax.Array:
            def attend(
                probes: jax.Array, queries: jax.Array, ends: jax.Array, rows: jax.Array
            ) -> jax.Array:
                table = jnp.asarray(layout.page_table)[rows]
                groups = self._choose(probes, ends, table, index.groups, layer)
                return self._gather_and_attend(queries, groups, ends, table, cache.attention, layer)

            size = 1 if len(x) <= len(layout.page_table) else _TOKENS_AT_ONCE
            tiling = tile_by_group(layout.sequences, len(layout.page_table), size)
            tiles = (part[tiling.sources] for part in (probes, queries, layout.positions + 1))
            operands = (*tiles, tiling.groups)
            return tiling.untile(map_tiles(attend, operands, tiling.count, _TOKENS_AT_ONCE // size))

        is_within_budget = layout.positions.max() < config.budget
        return lax.cond(is_within_budget, to_all, to_chosen), cache._replace(indexer=index)

    def _cache_keys(
        self, keys: jax.Array, index: IndexPages, layer: jax.Array, step: Step
    ) -> IndexPages:
        """Store each token's key, and the pooled key of each group that a token completes."""
        layout, group_size, page_size = step.layout, self.config.group_size, index.tokens.shape[2]
        tokens = write_tokens(index.tokens, layer, layout, keys)
        firsts = layout.positions // group_size * group_size
        page = page_of(layout, firsts, tokens)
        members = tokens[layer, page[:, None], firsts[:, None] % page_size + jnp.arange(group_size)]
        pooled = self.key_norm(members.astype(jnp.float32).mean(1, keepdims=True), layer)
        places = step.batch.images and step.batch.images.group_coordinates
        places = firsts if places is None else pad_axis(places, 1, len(firsts))
        pooled = rotate(pooled, rotation(self.model.rotary, places))[:, 0].astype(tokens.dtype)
        page = jnp.where(layout.positions == firsts + group_size - 1, page, tokens.shape[1])
        place = layer, page, firsts % page_size // group_size
        return IndexPages(tokens, index.groups.at[place].set(pooled, mode="drop"))

    def _choose(
        self,
        probes: jax.Array,  # [tiles, tokens, indexer heads, head size]
        ends: jax.Array,  # [tiles, tokens] each token's position, plus one
        table: jax.Array,  # [tiles, pages]
        keys: jax.Array,  # [layers, pages, groups in a page, head size]
        layer: jax.Array,
    ) -> jax.Array:  # [tiles, tokens, chosen] the top-scoring complete groups, or -1 for none
        group_size, per_page = self.config.group_size, keys.shape[2]
        chosen = self.config.budget // group_size
        block_pages = -(-_BUDGETS_PER_BLOCK * chosen // per_page)
        block_size, whole_groups = block_pages * per_page, ends[..., None] // group_size
        scores_shape = (*ends.shape, block_size)

        def add_block(block: jax.Array, best: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
            pages = table.at[:, block * block_pages + jnp.arange(block_pages)].get(mode="clip")
            block_keys = keys[layer, pages].reshape(len(table), block_size, -1)
            scores = einsum("nthd,ngd->nthg", probes.astype(keys.dtype), block_keys)
            groups = jnp.broadcast_to(block * block_size + jnp.arange(block_size), scores_shape)
            scores = jnp.where(groups < whole_groups, jax.nn.relu(scores).sum(2), -jnp.inf)
            scores, places = lax.top_k(jnp.concatenate([best[0], scores], -1), chosen)
            return scores, jnp.take_along_axis(jnp.concatenate([best[1], groups], -1), places, -1)

        nothing = jnp.full((*ends.shape, chosen), -jnp.inf), jnp.full((*ends.shape, chosen), -1)
        scores, groups = lax.fori_loop(0, -(-whole_groups.max() // block_size), add_block, nothing)
        return jnp.where(scores > -jnp.inf, groups, -1)

    def _gather_and_attend(
        self,
        queries: jax.Array,  # [tiles, tokens, heads, head size]
        groups: jax.Array,  # [tiles, tokens, chosen]
        ends: jax.Array,  # [tiles, tokens]
        table: jax.Array,  # [tiles, pages]
        cache: KVPages,
        layer: jax.Array,
    ) -> jax.Array:
        """Attend to the chosen groups, and always to the last group, which is incomplete."""
        group_size, page_size = self.config.group_size, cache.keys.shape[2]
        groups = jnp.concatenate([groups, ends[..., None] // group_size], -1)
        positions = groups[..., None] * group_size + jnp.arange(group_size)
        positions = positions.reshape(*ends.shape, -1)
        is_seen = (positions >= 0) & (positions < ends[..., None])
        positions = jnp.where(is_seen, positions, 0)
        pages = table[jnp.arange(len(table))[:, None, None], positions // page_size]
        by_head = (cache.keys.shape[-1] // queries.shape[-1], queries.shape[-1])
        keys, values = (
            from_cache(rows, queries.dtype).reshape(*positions.shape, *by_head)
            for rows in (part[layer, pages, positions % page_size] for part in cache)
        )
        grouped = queries.reshape(*ends.shape, by_head[0], -1, by_head[1])
        scores = einsum("nthqd,ntkhd->nthqk", grouped, keys) * self.model.attention_scale
        weights = jax.nn.softmax(scores, where=is_seen[:, :, None, None]).astype(values.dtype)
        mixed = einsum("nthqk,ntkhd->nthqd", weights, values)
        return mixed.reshape(queries.shape).astype(queries.dtype)
