"""Packs a step's chunks into arrays of a bucket's size."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.model.config import ModelConfig
from callwright.model.ngram_table import NgramTable
from callwright.model.step import Batch, ImageInputs
from callwright.model.transformer import Transformer
from callwright.serve.engine.images import Image, coordinates
from callwright.serve.engine.limits import Limits
from callwright.serve.engine.scheduler import Chunk


def pack_batch(chunks: Sequence[Chunk], limits: Limits, bucket: int | None = None) -> Batch:
    """By default, in the least bucket that fits.

    Row i is chunk i, with logits for its last certain token. Logits for guesses follow, in order.
    """
    token_count = sum(chunk.size for chunk in chunks)
    bucket = bucket or next(size for size in limits.buckets if size >= token_count)
    rows = limits.rows_for(bucket)

    tokens, positions, sequences = _filled(bucket), _filled(bucket), _filled(bucket, rows)
    most_pages = max((len(chunk.job.pages) for chunk in chunks), default=0)
    page_table, logit_tokens = _filled((rows, most_pages)), _filled(rows)
    slots, lengths = _filled(rows), _filled(rows)
    guessed: list[int] = []
    for row, (chunk, span) in enumerate(_spans(chunks)):
        tokens[span] = [*chunk.job.tokens[chunk.start : chunk.end], *chunk.guess]
        positions[span] = range(chunk.start, chunk.start + chunk.size)
        sequences[span] = row
        page_table[row, : len(chunk.job.pages)] = chunk.job.pages
        logit_tokens[row] = span.stop - len(chunk.guess) - 1
        guessed += range(span.stop - len(chunk.guess), span.stop)
        slots[row], lengths[row] = chunk.job.slot, chunk.end - chunk.start
    logit_tokens[len(chunks) :][: len(guessed)] = guessed
    states = None if limits.snapshot_count is None else StateLayout(sequences, slots, lengths)
    return Batch(tokens, TokenLayout(sequences, positions, page_table), logit_tokens, states)


def with_full_page_table(batch: Batch, limits: Limits) -> Batch:
    """It goes to other hosts only as wide as it is in use."""
    used = batch.layout.page_table
    table = _filled((len(used), limits.pages_per_sequence))
    table[:, : used.shape[1]] = used
    return batch._replace(layout=batch.layout._replace(page_table=table))


def abstract_batch(model: Transformer, limits: Limits, bucket: int) -> Batch:
    """With the shapes of a real step's."""
    config, batch = model.config, with_full_page_table(pack_batch([], limits, bucket), limits)
    if shape := feature_shape(config, bucket):
        features: Any = jax.ShapeDtypeStruct(shape, model.precision.dtype)
        batch = batch._replace(
            images=ImageInputs(_filled(bucket) > 0, features, _filled((3, bucket)))
        )
    if ngrams := config.ngrams:
        embeddings: Any = jax.ShapeDtypeStruct(
            (len(ngrams.layers), bucket, ngrams.size), np.float32
        )
        batch = batch._replace(ngrams=embeddings)
    return batch


def feature_shape(config: ModelConfig, bucket: int) -> tuple[int, int, int] | None:
    vision = config.vision
    return (1 + len(vision.deep_layers), bucket, config.hidden_size) if vision else None


def pack_images(
    chunks: Sequence[Chunk], bucket: int, encode: Callable[[Image], np.ndarray]
) -> ImageInputs:
    """With no image its features are None, and zeros that stay on the device take their place."""
    is_image, places = _filled(bucket) > 0, _filled((3, bucket))
    features: Any = None
    for chunk, span in _spans(chunks):
        places[:, span] = coordinates(chunk.job.images, chunk.start, chunk.start + chunk.size)
        for placed in chunk.job.images:
            first, last = max(placed.start, chunk.start), min(placed.end, chunk.end)
            if first < last:
                own = encode(placed.image)
                if features is None:
                    features = np.zeros((len(own), bucket, own.shape[2]), own.dtype)
                here = slice(span.start + first - chunk.start, span.start + last - chunk.start)
                features[:, here] = own[:, first - placed.start : last - placed.start]
                is_image[here] = True
    return ImageInputs(is_image, features, places)


def pack_ngrams(chunks: Sequence[Chunk], tables: Sequence[NgramTable], bucket: int) -> Any:
    def embedded(table: NgramTable, chunk: Chunk) -> np.ndarray:
        tokens = [*chunk.job.tokens, *chunk.guess] if chunk.guess else chunk.job.tokens
        return table.embed(tokens, chunk.start, chunk.start + chunk.size)

    embeddings = [np.concatenate([embedded(table, one) for one in chunks]) for table in tables]
    return np.pad(embeddings, [(0, 0), (0, bucket - len(embeddings[0])), (0, 0)])


def _spans(chunks: Sequence[Chunk]) -> Iterator[tuple[Chunk, slice]]:
    offset = 0
    for chunk in chunks:
        yield chunk, slice(offset, offset := offset + chunk.size)


def _filled(shape: Any, value: int = 0) -> Any:
    return np.full(shape, value, np.int32)
