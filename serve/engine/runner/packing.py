"""Packs a step into one array of integers, for one upload, and unpacks it into a `Batch`.

With asynchronous scheduling, the host packs a step before it knows what the last one sampled. The
sampler leaves that on the device in a small table, the feed. For a row that is fed from it, the
device fills in the token, and skips the draft tokens that were rejected.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.model.batch import Batch, ImageInputs
from callwright.model.mtp_draft import DRAFT_LENGTH
from callwright.serve.engine.images import coordinates
from callwright.serve.engine.runner.limits import EngineLimits
from callwright.serve.engine.scheduler.scheduler import ON_DEVICE, Chunk

NEWEST_PAGES = 2
"""How many of its last pages a row carries. The device keeps the rest of each page table."""

ACCEPTED, SAMPLED, FIRST_DRAFT = range(3)
FEED_WIDTH = FIRST_DRAFT + DRAFT_LENGTH
"""The columns of a feed, which has a row for each chunk of the last step."""


class _Row(NamedTuple):
    slot: Any
    start: Any
    known: Any  # how many of its tokens are not drafts
    drafted: Any
    in_flight: Any  # the last step's draft tokens, if the row is fed, or -1
    next_token: Any  # of a prompt that goes on in a later step, or -1
    page_count: Any
    last_but_one_page: Any
    last_page: Any


class PackedBatch(NamedTuple):
    """What `forward` is given. The last two are for the models that have such layers."""

    integers: Any
    features: Any = None
    ngrams: Any = None


class UnpackedBatch(NamedTuple):
    batch: Batch
    page_tables: jax.Array  # [slots, pages]
    page_counts: jax.Array  # [rows]
    next_tokens: jax.Array  # [rows] as in `_Row`


@dataclass(frozen=True)
class BatchPacker:
    limits: EngineLimits
    reads_images: bool
    group_size: int | None = None  # of a sparse attention indexer

    def bucket_for(self, chunks: Sequence[Chunk]) -> int:
        counts = [0] * self.limits.ranks
        for chunk in chunks:
            counts[chunk.seq.rank] += chunk.size
        most = max(counts)
        return next(size for size in self.limits.buckets if size >= most)

    def pack(self, chunks: Sequence[Chunk], bucket: int) -> np.ndarray:
        """Row i is chunk i, with logits for its last known token. Those for drafts follow."""
        tokens: list[int] = []
        table: list[int] = []
        logit_rows = [value for row in range(len(chunks)) for value in (row, 0)]
        for row, chunk in enumerate(chunks):
            seq, pages, in_flight = chunk.seq, chunk.seq.pages, chunk.in_flight
            tokens += seq.tokens[chunk.start : chunk.end] if in_flight is None else [*in_flight, 0]
            table += (
                *(seq.slot, chunk.start, chunk.end - chunk.start, len(chunk.drafts)),
                -1 if in_flight is None else len(in_flight),
                seq.tokens[chunk.end] if chunk.end < len(seq.tokens) else -1,
                *(len(pages), pages[len(pages) - 2], pages[-1]),
            )
            for depth, token in enumerate(chunk.drafts, 1):
                tokens.append(token)
                logit_rows += row, depth
        sections = self._sections(bucket)
        packed = np.zeros(sections[-1].stop, np.int32)
        for section, values in zip(sections, (table, logit_rows, tokens), strict=False):
            packed[section.start : section.start + len(values)] = values
        if self.reads_images:
            places = packed[sections[3]].reshape(-1, self.limits.tokens_for(bucket))
            _pack_mrope(chunks, places, self.group_size)
        return packed

    def size(self, bucket: int) -> int:
        return int(self._sections(bucket)[-1].stop)

    def bucket_of(self, packed_size: int) -> int:
        return next(one for one in self.limits.buckets if self.size(one) == packed_size)

    def unpack(self, packed: PackedBatch, page_tables: jax.Array, feed: jax.Array) -> UnpackedBatch:
        """On the device."""
        limits, bucket = self.limits, self.bucket_of(len(packed.integers))
        table, logit_rows, tokens, places = (packed.integers[one] for one in self._sections(bucket))
        count, is_recurrent = limits.rows_for(bucket), limits.snapshot_count is not None
        rows, feed = _Row(*table.reshape(count, -1).T), feed[:count]

        # Recurrent state is not updated by draft tokens, so the accepted ones run again.
        is_fed = (rows.in_flight >= 0) & (rows.known > 0)
        accepted = jnp.where(is_fed, feed[:, ACCEPTED], 0)
        known = rows.known + accepted * is_recurrent
        starts = rows.start + accepted * (not is_recurrent)
        sizes, index = known + rows.drafted, jnp.arange(len(tokens))
        firsts = _sums_before(sizes)
        sequences = (index[:, None] >= firsts + sizes).sum(1, dtype=jnp.int32)
        row, is_real = jnp.minimum(sequences, count - 1), sequences < count
        offset = index - firsts[row]
        depth = offset - (known[row] - 1)

        packed_sizes = rows.known + rows.drafted + rows.in_flight.clip(0)
        packed_offset = jnp.where(is_fed[row] & (depth >= 0), rows.in_flight[row] + depth, offset)
        source = jnp.minimum(_sums_before(packed_sizes)[row] + packed_offset, len(tokens) - 1)
        tokens = tokens[source]
        from_feed = is_fed[row] & ((depth == 0) | (tokens == ON_DEVICE))
        tokens = jnp.where(from_feed, feed[row, SAMPLED + depth.clip(0, DRAFT_LENGTH)], tokens)
        tokens, positions = (jnp.where(is_real, one, 0) for one in (tokens, starts[row] + offset))

        newest = rows.page_count[:, None] + jnp.arange(-NEWEST_PAGES, 0)
        newest = jnp.where(newest >= 0, newest, page_tables.shape[1])
        pages = jnp.stack(rows[-NEWEST_PAGES:], 1)
        page_tables = page_tables.at[rows.slot[:, None], newest].set(pages, mode="drop")

        logit_row, logit_depth = logit_rows.reshape(count, 2).T
        images = None
        if self.reads_images:
            own = places.reshape(-1, len(tokens))[:, source]
            images = ImageInputs(is_real & (own[3] > 0), packed.features, positions + own[:3])
            if size := self.group_size:
                images = images._replace(group_coordinates=positions // size * size + own[4:])
        ranks, slots = None, rows.slot
        if limits.ranks > 1:
            ranks, slots = jnp.divmod(rows.slot, limits.slots_per_rank)
        batch = Batch(
            tokens,
            TokenLayout(sequences, positions, page_tables[rows.slot]),
            (firsts + known - 1)[logit_row] + logit_depth,
            StateLayout(sequences, slots, known) if is_recurrent else None,
            images,
            packed.ngrams,
            ranks=ranks,
        )
        return UnpackedBatch(batch, page_tables, rows.page_count, rows.next_token)

    def _sections(self, bucket: int) -> list[slice]:
        """The rows, the (row, depth) of each row of logits, the tokens, and M-RoPE positions."""
        rows, tokens = self.limits.rows_for(bucket), self.limits.tokens_for(bucket)
        second = len(_Row._fields) * rows
        third = second + 2 * rows
        fourth = third + tokens
        end = fourth + (7 if self.group_size else 4) * tokens * self.reads_images
        return [slice(0, second), slice(second, third), slice(third, fourth), slice(fourth, end)]


def _pack_mrope(chunks: Sequence[Chunk], places: np.ndarray, group_size: int | None) -> None:
    """[4, tokens]: each M-RoPE coordinate less the position, and whether it is of an image.

    For an indexer, three more rows hold the same differences for the first token of each group.
    """
    first = 0
    for chunk in chunks:
        if images := chunk.seq.images:
            own, end = places[:, first : first + chunk.size], chunk.start + chunk.size
            positions = np.arange(chunk.start, end)
            own[:3] = coordinates(images, positions) - positions
            if group_size:
                firsts = positions // group_size * group_size
                own[4:] = coordinates(images, firsts) - firsts
            for one in images:
                own[3, max(one.start - chunk.start, 0) : max(one.end - chunk.start, 0)] = 1
        first += chunk.size


def _sums_before(sizes: jax.Array) -> jax.Array:
    """An exclusive `cumsum`, written so that XLA can fuse it with its consumers."""
    index = jnp.arange(len(sizes))
    return jnp.where(index[:, None] > index, sizes, 0).sum(1)
