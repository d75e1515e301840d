"""The model's pure functions that the engine compiles. Each runs on every device."""

import jax
import jax.numpy as jnp

from callwright.kernels_pallas.registry import Kernels
from callwright.model import mtp_draft
from callwright.model.adapters import Adapters
from callwright.model.batch import Controls, Taps
from callwright.model.cache.state import Cache
from callwright.model.sharding.partition import MESH_AXES
from callwright.model.transformer import Transformer
from callwright.serve.engine.runner.packing import (
    ACCEPTED,
    FIRST_DRAFT,
    SAMPLED,
    BatchPacker,
    PackedBatch,
)


def forward(
    model: Transformer,
    cache: Cache,
    page_tables: jax.Array,  # [slots, pages]
    packed: PackedBatch,
    feed: jax.Array,  # [slots, FEED_WIDTH]
    *,
    kernels: Kernels,
    packer: BatchPacker,
) -> tuple[jax.Array, jax.Array, Cache, jax.Array]:
    """Returns logits [rows, vocabulary shard], hidden [tokens, hidden], cache and page tables."""
    batch, page_tables, *_ = packer.unpack(packed, page_tables, feed)
    hidden, cache = model(batch, cache, kernels)
    return model.own_logits(hidden[batch.logit_tokens], kernels), hidden, cache, page_tables


def forward_controlled(
    model: Transformer,
    cache: Cache,
    page_tables: jax.Array,
    packed: PackedBatch,
    feed: jax.Array,
    controls: Controls,
    adapters: Adapters | None,
    *,
    kernels: Kernels,
    packer: BatchPacker,
) -> tuple[jax.Array, jax.Array, Cache, jax.Array, Taps | None, jax.Array]:
    """`forward`'s results, the taps, and the tapped hidden state for each row of logits."""
    batch, page_tables, *_ = packer.unpack(packed, page_tables, feed)
    factors = adapters.of(model) if adapters else None
    hidden, cache, taps = model.controlled(
        batch._replace(controls=controls), cache, kernels, factors
    )
    assert taps is not None
    logits = model.own_logits(hidden[batch.logit_tokens], kernels)
    return logits, hidden, cache, page_tables, taps, taps.hidden[batch.logit_tokens]


def spread_feed(feed: jax.Array) -> jax.Array:
    """One device has the feed, and the others have zeros."""
    return jnp.asarray(jax.lax.psum(feed, MESH_AXES))


def draft(
    model: Transformer,
    cache: Cache,
    page_tables: jax.Array,  # [slots, pages]
    packed: PackedBatch,
    feeds: tuple[jax.Array, jax.Array],
    hidden: jax.Array,  # [tokens, hidden]
    is_wanted: jax.Array,
    *,
    kernels: Kernels,
    packer: BatchPacker,
) -> tuple[jax.Array, Cache]:
    """Run the MTP head, after `forward` and the sampler.

    `feeds` are the one that `forward` read and the one that the sampler wrote. Returns the second,
    with the new draft tokens added.
    """
    batch, _, page_counts, next_tokens = packer.unpack(packed, page_tables, feeds[0])
    rows, sequences = len(page_counts), batch.layout.sequences
    own, is_used = feeds[1][:rows], page_counts > 0
    last = batch.logit_tokens + own[:, ACCEPTED]
    final = jnp.where(next_tokens >= 0, next_tokens, own[:, SAMPLED])
    following = jnp.roll(batch.tokens, -1).at[jnp.where(is_used, last, len(sequences))].set(final)
    inputs = mtp_draft.DraftInputs(
        batch._replace(tokens=following, logit_tokens=last, states=None, images=None),
        batch.images.coordinates if batch.images else batch.layout.positions,
        page_counts * packer.limits.page_size,
        is_wanted,
    )
    drafts, cache = mtp_draft.draft(model, cache, hidden, inputs, kernels=kernels)
    return feeds[1].at[:rows, FIRST_DRAFT:].set(drafts), cache


def set_page_table(page_tables: jax.Array, slot: jax.Array, pages: jax.Array) -> jax.Array:
    return page_tables.at[slot].set(pages)
