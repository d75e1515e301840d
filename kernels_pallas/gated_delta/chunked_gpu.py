"""The chunked form of the delta rule for GPUs.

One kernel inverts each chunk's triangular system, and a second carries the state through the
chunks. Only two 64 by 64 matrices a head pass between them. With the state S that a segment starts
from, and the decays since its start and until its end:

    updates = (values.T - (S @ keys.T) * since) @ inverse.T        (only the segment's own columns)
    outputs = (S @ queries.T) * since + updates @ mixing.T
    S = decay * S + (updates * until) @ keys
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from callwright.kernels_pallas.common import mosaic
from callwright.kernels_pallas.common.gpu import Gpu
from callwright.kernels_pallas.common.mosaic import MMA_ROWS, PER_COLUMN, PER_ROW, full, iota
from callwright.kernels_pallas.common.precision import bfloat16_terms
from callwright.kernels_pallas.common.tensor_cores import matmul_add
from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.schedule import CHUNK, Chunked

_TERMS = 2  # always two bfloat16 terms, since errors in the float32 state would add up
_SQUARE = CHUNK, CHUNK


def scan(
    inputs: DeltaInputs,
    chunked: Chunked,
    states_ref: Any,
    layer: jax.Array,
    outputs: jax.Array,  # [tokens, heads, value size]
    *,
    gpu: Gpu,
    **options: Any,
) -> jax.Array:
    """Fill in the chunked tokens' rows of `outputs`."""
    tokens, heads, value_size = inputs.values.shape
    key_size, chunks = inputs.keys.shape[2], tokens // CHUNK
    buffers = [mosaic.term_buffers(CHUNK, width, _TERMS) for width in (CHUNK, key_size, key_size)]
    gates, segment = jnp.stack([inputs.log_decays.T, inputs.rates.T]), chunked.segment_of_token
    shapes = [(chunks, heads, *_SQUARE)] * 2 + [(chunks, heads, CHUNK)] * 2
    prepared = mosaic.launch(
        "gated_delta_inverse",
        [(chunks * heads, functools.partial(_invert, gpu))],
        # Twice, since Mosaic would merge two loads of one vector that need different layouts.
        (inputs.queries, inputs.keys, (gates, segment), (gates, segment)),
        [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes],
        buffers[:2],
        gpu=gpu,
        **options,
    )
    out_ref = jax.new_ref(outputs)
    mosaic.launch(
        "gated_delta_chunked",
        [(heads * value_size // MMA_ROWS, functools.partial(_carry_state, gpu))],
        (*inputs[:3], prepared, chunked.segments, states_ref, layer[None], out_ref),
        (),
        buffers,
        gpu=gpu,
        **options,
    )
    return jnp.asarray(jax.freeze(out_ref))


def _matmul(gpu: Gpu, left: jax.Array, right_terms: list[Any]) -> jax.Array:
    return matmul_add(gpu, full(_SQUARE, 0), bfloat16_terms(left, _TERMS), right_terms)


def _invert(gpu: Gpu, block: jax.Array, refs: Any, out_refs: Any, *buffers: list[Any]) -> None:
    queries_ref, keys_ref, (gates_ref, segment_ref), (column_gates_ref, column_segment_ref) = refs
    (inverse_ref, mixing_ref, since_ref, until_ref), heads = out_refs, gates_ref.shape[1]
    chunk, head = mosaic.unravel(block, heads)
    tokens = pl.ds(chunk * CHUNK, CHUNK)
    own = tokens, lax.div(head, heads // keys_ref.shape[1])

    def times(left: jax.Array, right: jax.Array) -> jax.Array:
        for buffer, term in zip(buffers[0], bfloat16_terms(right, _TERMS), strict=True):
            buffer[...] = term
        mosaic.commit_smem(gpu)
        return _matmul(gpu, left, buffers[0])

    def by_row(ref: Any) -> jax.Array:
        return mosaic.broadcast_column(mosaic.load(ref, PER_ROW), row)

    def by_column(ref: Any) -> jax.Array:
        return mosaic.broadcast_row(mosaic.load(ref, PER_COLUMN), row)

    row, column = iota(_SQUARE, 0), iota(_SQUARE, 1)
    is_together = by_row(segment_ref.at[tokens]) == by_column(column_segment_ref.at[tokens])
    log_decays = jnp.where(is_together, by_column(column_gates_ref.at[0, head, tokens]), 0)
    since_ref[chunk, head] = jnp.exp(jnp.where(row >= column, log_decays, 0).sum(axis=1))
    until_ref[chunk, head] = jnp.exp(jnp.where(row < column, log_decays, 0).sum(axis=1))
    # The steps from here on are those of `chunks._prepare`, which explains them.
    steps = jnp.where(is_together & (row > column), by_row(gates_ref.at[0, head, tokens]), 0)
    between = jnp.exp(times(jnp.where(row >= column, full(_SQUARE, 1), 0), steps))
    keys_transposed = mosaic.transposed(mosaic.stage_in_smem(gpu, keys_ref.at[own], buffers[1]))
    mixing = _matmul(gpu, mosaic.load(queries_ref.at[own]), keys_transposed) * between
    mixing_ref[chunk, head] = jnp.where(is_together & (row >= column), mixing, 0)
    overlaps = _matmul(gpu, mosaic.load(keys_ref.at[own]), keys_transposed) * between
    overlaps *= by_row(gates_ref.at[1, head, tokens])
    overlaps = jnp.where(is_together & (row > column), overlaps, 0)

    def joins(level: jax.Array | int) -> jax.Array:
        return jnp.where((iota(_SQUARE, 0) ^ iota(_SQUARE, 1)) >> level == 1, overlaps, 0)

    def doubled(level: jax.Array, inverse: jax.Array) -> jax.Array:
        return inverse - times(times(inverse, joins(level)), inverse)

    inverse = jnp.where(row == column, full(_SQUARE, 1), 0) - joins(0)
    inverse = lax.fori_loop(1, CHUNK.bit_length() - 1, doubled, inverse)
    inverse_ref[chunk, head] = inverse * by_column(column_gates_ref.at[1, head, tokens])


def _carry_state(gpu: Gpu, block: jax.Array, refs: Any, _: Any, *buffers: list[Any]) -> None:
    queries_ref, keys_ref, values_ref, prepared, segments, states_ref, layer_ref, out_ref = refs
    inverse_ref, mixing_ref, since_ref, until_ref = prepared
    _, heads, value_size = values_ref.shape
    head, part = mosaic.unravel(block, value_size // MMA_ROWS)
    rows, key_head = pl.ds(part * MMA_ROWS, MMA_ROWS), lax.div(head, heads // keys_ref.shape[1])

    def advance(segment: Any, state: jax.Array) -> jax.Array:
        stored_ref = states_ref.at[layer_ref[0], segments.slots[segment], head, rows]
        chunk, first = mosaic.unravel(segments.starts[segment], CHUNK)
        tokens, end = pl.ds(chunk * CHUNK, CHUNK), segments.ends[segment] - chunk * CHUNK
        state = lax.cond(
            segments.loads[segment] == 1, lambda: mosaic.load(stored_ref), lambda: state
        )

        def scaled(block: jax.Array, decays_ref: Any) -> jax.Array:
            decays = mosaic.load(decays_ref.at[chunk, head], PER_COLUMN)
            return block * mosaic.broadcast_row(decays, block)

        def own(block: jax.Array, others: Any = 0) -> jax.Array:
            return jnp.where((iota(_SQUARE, 1) >= first) & (iota(_SQUARE, 1) < end), block, others)

        def times_square(left: jax.Array, ref: Any, start: jax.Array) -> jax.Array:
            square = mosaic.transposed(mosaic.stage_in_smem(gpu, ref.at[chunk, head], buffers[0]))
            return matmul_add(gpu, start, bfloat16_terms(left, _TERMS), square)

        def recall(staged: list[Any]) -> jax.Array:
            # The barrier makes each call split the state again, which saves registers.
            terms = bfloat16_terms(lax.optimization_barrier(state), _TERMS)
            product = matmul_add(gpu, full(_SQUARE, 0), terms, mosaic.transposed(staged))
            return scaled(product, since_ref)

        keys = mosaic.stage_in_smem(gpu, keys_ref.at[tokens, key_head], buffers[1])
        queries = mosaic.stage_in_smem(gpu, queries_ref.at[tokens, key_head], buffers[2])
        out = out_ref.at[tokens, head, rows]
        erased = lax.optimization_barrier(recall(keys))
        deltas = own(mosaic.load_transposed(values_ref.at[tokens, head, rows]) - erased)
        updates = own(times_square(deltas, inverse_ref, full(_SQUARE, 0)))
        outputs = times_square(updates, mixing_ref, recall(queries))
        # The other columns belong to other segments, so they are read and written back.
        mosaic.store_transposed(gpu, out, own(outputs, mosaic.load_transposed(out)))
        terms = bfloat16_terms(scaled(updates, until_ref), _TERMS)
        state = matmul_add(gpu, state * since_ref[chunk, head, end - 1], terms, keys)

        @pl.when(segments.stores[segment] == 1)
        def _() -> None:
            stored_ref[...] = state

        return state

    lax.fori_loop(0, segments.in_use[0], advance, full((MMA_ROWS, states_ref.shape[-1]), 0))
