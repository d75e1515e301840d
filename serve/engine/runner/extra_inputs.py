"""The inputs of a step that only some models have: image features and n-gram embeddings."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from callwright.model.checkpoint.ngram_table import NgramTable
from callwright.model.config import ModelConfig
from callwright.serve.engine.runner.packing import ACCEPTED, SAMPLED
from callwright.serve.engine.scheduler.scheduler import Chunk

_LONGEST_NGRAM = 64  # more than any table looks back


def feature_shape(config: ModelConfig, bucket: int) -> tuple[int, int, int] | None:
    vision = config.vision
    return (1 + len(vision.deep_layers), bucket, config.hidden_size) if vision else None


def pack_features(chunks: Sequence[Chunk], bucket: int) -> np.ndarray | None:
    """Image features by token. None if the step has no image; the worker then uses zeros."""
    features, offset = None, 0
    for chunk in chunks:
        for placed in chunk.seq.images:
            first, last = max(placed.start, chunk.start), min(placed.end, chunk.end)
            if first < last:
                own = chunk.seq.image_features[placed.start].result()
                if features is None:
                    features = np.zeros((len(own), bucket, own.shape[2]), own.dtype)
                here = slice(offset + first - chunk.start, offset + last - chunk.start)
                features[:, here] = own[:, first - placed.start : last - placed.start]
                if last == placed.end:
                    del chunk.seq.image_features[placed.start]
        offset += chunk.size
    return features


def pack_ngrams(
    chunks: Sequence[Chunk], tables: Sequence[NgramTable], bucket: int, feed: Any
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
    return np.pad(embeddings, [(0, 0), (0, bucket - len(embeddings[0])), (0, 0)])
