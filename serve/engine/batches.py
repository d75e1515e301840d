"""Packs a step's chunks into arrays of a bucket's size."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.model.step import Batch
from callwright.serve.engine.limits import Limits
from callwright.serve.engine.scheduler import Chunk


def pack_batch(chunks: Sequence[Chunk], limits: Limits, bucket: int | None = None) -> Batch:
    """Row i is chunk i, with logits for its last token. By default, the least bucket that fits."""
    token_count = sum(chunk.end - chunk.start for chunk in chunks)
    bucket = bucket or next(size for size in limits.buckets if size >= token_count)
    rows = limits.rows_for(bucket)

    def filled(shape: Any, value: int = 0) -> Any:
        return np.full(shape, value, np.int32)

    tokens, positions, sequences = filled(bucket), filled(bucket), filled(bucket, rows)
    page_table, logit_tokens = filled((rows, limits.pages_per_sequence)), filled(rows)
    offset = 0
    for row, chunk in enumerate(chunks):
        span = slice(offset, offset + chunk.end - chunk.start)
        tokens[span] = chunk.job.tokens[chunk.start : chunk.end]
        positions[span] = range(chunk.start, chunk.end)
        sequences[span] = row
        page_table[row, : len(chunk.job.pages)] = chunk.job.pages
        logit_tokens[row] = span.stop - 1
        offset = span.stop
    return Batch(tokens, TokenLayout(sequences, positions, page_table), logit_tokens)
