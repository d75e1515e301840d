"""The inputs of a step that not every step has: image features, n-gram embeddings and controls."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from callwright.model.batch import NO_LAYER, Controls
from callwright.model.checkpoint.ngram_table import NgramTable
from callwright.model.config import ModelConfig
from callwright.model.layers.lora import NO_ADAPTER
from callwright.serve.engine.runner.packing import ACCEPTED, SAMPLED
from callwright.serve.engine.scheduler.scheduler import Chunk

_LONGEST_NGRAM = 64  # more than any table looks back


def feature_shape(config: ModelConfig, token_count: int) -> tuple[int, int, int] | None:
    vision = config.vision
    return (1 + len(vision.deep_layers), token_count, config.hidden_size) if vision else None


def pack_features(chunks: Sequence[Chunk], token_count: int) -> np.ndarray | None:
    """Image features by token. None if the step has no image; the worker then uses zeros."""
    features, offset = None, 0
    for chunk in chunks:
        for placed in chunk.seq.images:
            first, last = max(placed.start, chunk.start), min(placed.end, chunk.end)
            if first < last:
                own = chunk.seq.image_features[placed.start].result()
                if features is None:
                    features = np.zeros((len(own), token_count, own.shape[2]), own.dtype)
                here = slice(offset + first - chunk.start, offset + last - chunk.start)
                features[:, here] = own[:, first - placed.start : last - placed.start]
                if last == placed.end:
                    del chunk.seq.image_features[placed.start]
        offset += chunk.size
    return features


def pack_controls(chunks: Sequence[Chunk], rows: int, hidden_size: int) -> Controls:
    numbers = (np.full(rows, one, np.int32) for one in (NO_ADAPTER, NO_LAYER, NO_LAYER))
    controls = Controls._make([*numbers, np.zeros((rows, hidden_size), np.float32)])
    for row, seq in enumerate(chunk.seq for chunk in chunks):
        controls.adapters[row] = seq.plan.adapter
        controls.tapped_layers[row] = seq.plan.tapped_layer
        if steering := seq.request.steering:
            controls.steered_layers[row], controls.vectors[row] = steering.layer, steering.vector
    return controls


def pack_ngrams(
    chunks: Sequence[Chunk], tables: Sequence[NgramTable], token_count: int, feed: Any
) -> np.ndarray:
    """[tables, tokens, size]. `feed` is a NumPy array, if any chunk needs it."""
    windows = []
    for row, chunk in enumerate(chunks):
        past = chunk.seq.tokens[max(chunk.start - _LONGEST_NGRAM, 0) : chunk.start]
        own = chunk.seq.tokens[chunk.start : chunk.end]
        if chunk.in_flight is not None:
            own = [*chunk.in_flight[: feed[row, ACCEPTED]], feed[row, SAMPLED]]
        windows.append(([*past, *own, *chunk.drafts], len(past)))
    embeddings = [
        np.concatenate([table.embed(tokens, start, len(tokens)) for tokens, start in windows])
        for table in tables
    ]
    return np.pad(embeddings, [(0, 0), (0, token_count - len(embeddings[0])), (0, 0)])
