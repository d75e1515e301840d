"""Drives a model by hand, with no engine."""

import dataclasses

import jax
import numpy as np

from callwright.kernels_pallas.gated_delta import StateLayout
from callwright.kernels_pallas.paged_attention import TokenLayout
from callwright.kernels_pallas.registry import compiler_options
from callwright.model.batch import Batch
from callwright.model.cache.layout import empty_cache
from callwright.model.checkpoint.describe import describe_model
from callwright.model.checkpoint.files import Checkpoint
from callwright.model.checkpoint.load import load_model
from callwright.model.config import Precision
from callwright.model.families import read_config
from callwright.model.sharding.partition import ONE_DEVICE


def load(folder, dtype="float32", quantize="none", cache="auto", partition=ONE_DEVICE, **changes):
    checkpoint = Checkpoint(folder)
    values, precision = checkpoint.read_json("config.json"), Precision.named(dtype, quantize, cache)
    config = dataclasses.replace(read_config(values), **changes)
    model = describe_model(
        config, precision, partition, values=values, manifest=checkpoint.manifest
    )
    return load_model(checkpoint, model, partition.mesh(jax.devices()))


def stepped_logprobs(model, kernels, sequences, chunk, decoded=0, tables=()):
    """Each sequence's [tokens, vocabulary]. All advance together, a chunk a step, and then their
    last `decoded` tokens one at a time."""
    attention, count = kernels.paged_attention, len(sequences)
    width = -(-max(map(len, sequences)) // attention.page_size)
    page_table = np.random.default_rng(0).permutation(count * width).reshape(count, width)
    cache, words = empty_cache(model, kernels, page_table.size, count), model.config.vocabulary_size

    @jax.jit(compiler_options=compiler_options(jax.default_backend()), donate_argnums=1)
    def step(model, cache, batch):
        hidden, cache = model(batch, cache, kernels)
        return jax.nn.log_softmax(model.own_logits(hidden, kernels))[:, :words], cache

    results = [[] for _ in sequences]
    for size, spare in ((chunk, decoded), (1, 0)):
        while places := [
            (tokens[position], row, position)
            for row, tokens in enumerate(sequences)
            for position in range(len(results[row]), len(tokens) - spare)[:size]
        ]:
            padding = [(0, count, 0)] * (count * size - len(places))
            tokens, rows, positions = np.array(places + padding, np.int32).T
            batch = Batch(tokens, TokenLayout(rows, positions, page_table), None)
            if model.config.delta:
                lengths = np.bincount(rows, minlength=count + 1)[:count]
                batch = batch._replace(states=StateLayout(rows, np.arange(count)[::-1], lengths))
            if tables:  # for one sequence, in whole chunks
                span = positions[0], positions[-1] + 1
                batch = batch._replace(
                    ngrams=np.array([t.embed(*sequences, *span) for t in tables])
                )
            logprobs, cache = step(model, cache, batch)
            for (_, row, _), one in zip(places, np.asarray(logprobs), strict=False):
                results[row].append(one)
    return [np.array(one) for one in results]
