"""Hashed n-gram embeddings. The table is far larger than the model, so it stays in its files."""

import functools
import itertools
import re
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.formats.gguf.block_types import BLOCK_TYPES
from callwright.model.checkpoint.formats.gguf.matrix import dequantize_blocks
from callwright.model.config import NgramConfig
from callwright.model.errors import CheckpointError

NGRAM_TENSOR = re.compile(r".*\.layers\.(\d+)\.ple\.ple_embedding\.(.+)")


class NgramTable:
    """One layer's table, memory-mapped. A token reads a few rows, which the system caches."""

    def __init__(self, checkpoint: Checkpoint, config: NgramConfig, index: int) -> None:
        layer, self._config = config.layers[index], config
        found = filter(None, map(NGRAM_TENSOR.fullmatch, checkpoint.tensors))
        names = {one[2]: one[0] for one in found if int(one[1]) == layer}
        tensors = {part: checkpoint.tensors[name].mapped() for part, name in names.items()}
        prefix = f"layers.{layer}.ple.ple_embedding"
        take = functools.partial(_take, tensors, prefix)
        self._multipliers = take("layer_multipliers", (config.longest,))
        self._sizes = take("ngram_heads_vocab_sizes", (config.heads,))
        self._offsets = take("ngram_heads_offsets", (config.heads,))

        count = sum(name.startswith("ngram_embedding.shard_") for name in tensors)
        shards = [f"ngram_embedding.shard_{n}.weight" for n in range(max(count, 1))]
        shards = ["ngram_embedding.weight"] if "ngram_embedding.weight" in tensors else shards
        width = config.size // config.heads
        first = names.get(shards[0])
        self._block_type = checkpoint.tensors[first].block_type if first else ""
        if kind := BLOCK_TYPES.get(self._block_type):
            width = width // kind.weights * kind.byte_count
        self._shards = [take(name, (None, width)) for name in shards]
        self._floats(self._shards[0][:1])  # a type that cannot be read is reported now
        self._scale = np.float32(1)
        if self._shards[0].dtype == ml_dtypes.float8_e4m3fn:  # with one scale for the table
            self._scale = np.float32(take("ngram_embedding.weight_scale", (1,))[0])
        self._starts = np.array([0, *itertools.accumulate(map(len, self._shards))])
        for name in tensors:
            raise CheckpointError(f"the checkpoint has unexpected tensors: {prefix}.{name}")
        if self._starts[-1] != config.table_rows[index]:
            raise CheckpointError(
                f"{prefix}.ngram_embedding has {self._starts[-1]} rows, but config.json implies "
                f"{config.table_rows[index]}"
            )

    def embed(self, tokens: Sequence[int], start: int, end: int) -> np.ndarray:  # [tokens, size]
        config, reach = self._config, self._config.longest - 1
        boundary, count = config.boundary_token, end - start
        padding = [boundary] * (reach - start)
        window = np.array([*padding, *tokens[max(start - reach, 0) : end]], np.int64)
        hashes, is_cut, by_length = window[reach:] * self._multipliers[0], np.zeros(count, bool), []
        for age in range(1, config.longest):
            earlier = window[reach - age :][:count]
            is_cut |= earlier == boundary
            hashes = hashes ^ np.where(is_cut, boundary, earlier) * self._multipliers[age]
            by_length.append(hashes)
        by_head = np.stack(by_length, 1).repeat(config.heads_per_length, 1)
        rows = by_head % self._sizes + self._offsets

        shard_of_row = np.searchsorted(self._starts, rows, side="right") - 1
        embeddings = np.empty((*rows.shape, config.size // config.heads), np.float32)
        for shard in np.unique(shard_of_row):
            is_here = shard_of_row == shard
            own = self._shards[shard][rows[is_here] - self._starts[shard]]
            embeddings[is_here] = self._floats(own)
        return embeddings.reshape(count, -1) * self._scale

    def _floats(self, rows: np.ndarray) -> np.ndarray:
        return dequantize_blocks(rows, self._block_type) if self._block_type else rows


def ngram_tables(checkpoint: Checkpoint, config: NgramConfig | None) -> list[NgramTable]:
    return [NgramTable(checkpoint, config, i) for i in range(len(config.layers))] if config else []


def _take(
    tensors: dict[str, np.ndarray], prefix: str, name: str, shape: tuple[int | None, ...]
) -> np.ndarray:
    if (tensor := tensors.pop(name, None)) is None:
        raise CheckpointError(f"the checkpoint lacks tensors: {prefix}.{name}")
    if tensor.ndim != len(shape) or tensor.shape[-1] != shape[-1]:
        raise CheckpointError(
            f"{prefix}.{name} has the shape {tensor.shape}, but config.json implies {shape}"
        )
    return tensor
