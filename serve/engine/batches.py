"""Packs a step's chunks into arrays of a bucket's size."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.model.ngram_table import NgramTable
from callwright.model.step import Batch, ImageInputs
from callwright.serve.engine.images import Image, coordinates
from callwright.serve.engine.limits import Limits
from callwright.serve.engine.scheduler import Chunk


def pack_batch(chunks: Sequence[Chunk], limits: Limits, bucket: int | None = None) -> Batch:
    """Row i is chunk i, with logits for its last token. By default, the least bucket that fits."""
    token_count = sum(chunk.end - chunk.start for chunk in chunks)
    bucket = bucket or next(size for size in limits.buckets if size >= token_count)
    rows = limits.rows_for(bucket)

    tokens, positions, sequences = _filled(bucket), _filled(bucket), _filled(bucket, rows)
    page_table, logit_tokens = _filled((rows, limits.pages_per_sequence)), _filled(rows)
    slots, lengths = _filled(rows), _filled(rows)
    for row, (chunk, span) in enumerate(_spans(chunks)):
        tokens[span] = chunk.job.tokens[chunk.start : chunk.end]
        positions[span] = range(chunk.start, chunk.end)
        sequences[span] = row
        page_table[row, : len(chunk.job.pages)] = chunk.job.pages
        logit_tokens[row] = span.stop - 1
        slots[row], lengths[row] = chunk.job.slot, chunk.end - chunk.start
    states = None if limits.snapshot_count is None else StateLayout(sequences, slots, lengths)
    return Batch(tokens, TokenLayout(sequences, positions, page_table), logit_tokens, states)


def pack_images(
    chunks: Sequence[Chunk], blank: Any, encode: Callable[[Image], np.ndarray]
) -> ImageInputs:
    """`blank` is the features of a step with no image. It stays on the device."""
    bucket = blank.shape[1]
    is_image, features, places = _filled(bucket) > 0, blank, _filled((3, bucket))
    for chunk, span in _spans(chunks):
        places[:, span] = coordinates(chunk.job.images, chunk.start, chunk.end)
        for placed in chunk.job.images:
            first, last = max(placed.start, chunk.start), min(placed.end, chunk.end)
            if first < last:
                features = np.zeros(blank.shape, blank.dtype) if features is blank else features
                here = slice(span.start + first - chunk.start, span.start + last - chunk.start)
                features[:, here] = encode(placed.image)[
                    :, first - placed.start : last - placed.start
                ]
                is_image[here] = True
    return ImageInputs(is_image, jax.device_put(features), places)


def pack_ngrams(chunks: Sequence[Chunk], tables: Sequence[NgramTable], bucket: int) -> Any:
    embeddings = [
        np.concatenate([table.embed(chunk.job.tokens, chunk.start, chunk.end) for chunk in chunks])
        for table in tables
    ]
    return np.pad(embeddings, [(0, 0), (0, bucket - len(embeddings[0])), (0, 0)])


def _spans(chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, slice]]:
    offset = 0
    for chunk in chunks:
        yield chunk, slice(offset, offset := offset + chunk.end - chunk.start)


def _filled(shape: Any, value: int = 0) -> Any:
    return np.full(shape, value, np.int32)
