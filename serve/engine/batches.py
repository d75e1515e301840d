"""Packs a step's chunks into arrays of a bucket's size."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.model.config import ModelConfig
from callwright.model.drafting import DraftInputs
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

    most_pages = max((len(chunk.job.pages) for chunk in chunks), default=0)
    page_table = _filled((rows, most_pages))
    tokens: list[int] = []
    positions: list[int] = []
    sequences: list[int] = []
    certain: list[int] = []
    guessed: list[int] = []
    for row, (chunk, span) in enumerate(_spans(chunks)):
        tokens += chunk.job.tokens[chunk.start : chunk.end]
        tokens += chunk.guess
        positions += range(chunk.start, chunk.start + chunk.size)
        sequences += [row] * chunk.size
        page_table[row, : len(chunk.job.pages)] = chunk.job.pages
        certain.append(span.stop - len(chunk.guess) - 1)
        guessed += range(span.stop - len(chunk.guess), span.stop)
    layout = TokenLayout(_padded(sequences, bucket, rows), _padded(positions, bucket), page_table)
    states = None
    if limits.snapshot_count is not None:
        slots = _padded([chunk.job.slot for chunk in chunks], rows)
        lengths = _padded([chunk.end - chunk.start for chunk in chunks], rows)
        states = StateLayout(layout.sequences, slots, lengths)
    return Batch(_padded(tokens, bucket), layout, _padded(certain + guessed, rows), states)


def pack_draft(
    chunks: Sequence[Chunk], batch: Batch, accepted: Sequence[int], page_size: int, length: int
) -> DraftInputs:
    """From the chunks' batch, once their tokens are drawn and so many guesses `accepted`."""
    following, rows = _filled(len(batch.tokens)), len(batch.logit_tokens)
    for chunk, span in _spans(chunks):
        known = chunk.job.tokens[chunk.start + 1 : chunk.start + chunk.size + 1]
        following[span][: len(known)] = known
    last = batch.logit_tokens + _padded(accepted, rows)
    room = _padded([len(chunk.job.pages) * page_size for chunk in chunks], rows)
    places = batch.layout.positions if batch.images is None else batch.images.coordinates
    return DraftInputs(Batch(following, batch.layout, last), places, room, _filled((), length))


def with_full_page_table(batch: Batch, limits: Limits) -> Batch:
    """It goes to other hosts only as wide as it is in use."""
    used = batch.layout.page_table
    table: Any = np.zeros((len(used), limits.pages_per_sequence), np.int32)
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


def _padded(values: Sequence[int], size: int, spare: int = 0) -> Any:
    return np.array([*values, *[spare] * (size - len(values))], np.int32)


def _filled(shape: Any, value: int = 0) -> Any:
    return np.full(shape, value, np.int32)
