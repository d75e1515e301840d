"""The gated delta rule for TPU. A few heads' state stays in VMEM for a whole sequence."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from callwright.kernels_pallas.common.precision import dot_transposed
from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.chunks import PreparedChunks, scan_prepared
from callwright.kernels_pallas.gated_delta.schedule import CHUNK, Segments, run_both_forms

HEAD_ALIGNMENT = 128

_MAX_HEADS = 8

_Pair = tuple[jax.Array, jax.Array]


def _by_segment(heads: Any, segment: Any, *_: Any) -> tuple[Any, ...]:
    return segment, heads, 0, 0


def _recurrent(
    inputs: DeltaInputs,
    segments: Segments,
    states: jax.Array,
    layer: jax.Array,
    interpret: Any = False,
) -> _Pair:
    queries, keys, values, log_decays, rates = inputs
    count, heads, _ = values.shape
    group = math.gcd(heads, _MAX_HEADS)

    def as_rows(part: jax.Array) -> jax.Array:
        return part.reshape(count, -1, group, part.shape[-1])

    # What varies along the state's rows must lie along sublanes, so a head's values are a column.
    per_head = (jnp.broadcast_to(x[..., None], keys.shape) for x in (jnp.exp(log_decays), rates))
    operands = [as_rows(values).mT, *map(as_rows, (queries, keys, *per_head))]
    specs = [pl.BlockSpec((None, None, *one.shape[2:]), _by_segment) for one in operands]
    outputs, states = _walk(_step, operands, specs, segments, states, layer, interpret)
    return outputs.mT.reshape(values.shape), states


def _step(_start: Any, _end: Any, operands: Sequence[Any], out_ref: Any, state_ref: Any) -> None:
    values_ref, *row_refs = operands
    for head in range(state_ref.shape[0]):
        own = pl.ds(head, 1)
        query, key, decay, rate = (ref[own, :] for ref in row_refs)
        state = state_ref[head] * decay
        state += (values_ref[:, own] - (state * key).sum(-1, keepdims=True)) * (rate * key)
        state_ref[head] = state
        out_ref[:, own] = (state * query).sum(-1, keepdims=True)


def _chunked(
    chunks: PreparedChunks,
    decays: jax.Array,
    segments: Segments,
    states: jax.Array,
    layer: jax.Array,
    interpret: Any = False,
) -> _Pair:
    group = math.gcd(states.shape[2], _MAX_HEADS)

    def chunk_of(heads: Any, segment: Any, segments: Segments, _layer: Any) -> tuple[Any, ...]:
        return lax.div(segments.starts[segment], CHUNK), heads, 0, 0

    decays = jnp.broadcast_to(decays[..., None, None], (*decays.shape, 1, states.shape[-1]))
    specs = [pl.BlockSpec((None, group, *part.shape[2:]), chunk_of) for part in chunks]
    specs.append(pl.BlockSpec((None, group, *decays.shape[2:]), _by_segment))
    return _walk(_chunk, [*chunks, decays], specs, segments, states, layer, interpret)


def _chunk(start: Any, end: Any, operands: Sequence[Any], out_ref: Any, state_ref: Any) -> None:
    tokens = lax.div(start, CHUNK) * CHUNK + lax.broadcasted_iota(jnp.int32, out_ref.shape[1:], 1)
    is_own = (start <= tokens) & (tokens < end)

    @pl.loop(0, state_ref.shape[0])
    def _(head: Any) -> None:
        values, erasers, queries, mixing, keys, decay = (ref[head] for ref in operands)
        state = state_ref[head]
        updates = jnp.where(is_own, values - dot_transposed(state, erasers), 0)
        outputs = dot_transposed(state, queries) + dot_transposed(updates, mixing)
        out_ref[head] = jnp.where(is_own, outputs, out_ref[head])
        state_ref[head] = decay * state + jnp.dot(updates, keys, precision=lax.Precision.HIGHEST)


def _walk(
    advance: Callable[..., None],
    operands: list[jax.Array],
    specs: list[Any],
    segments: Segments,
    states: jax.Array,
    layer: jax.Array,
    interpret: Any,
) -> _Pair:
    """Call `advance` on each segment in order. The outputs are shaped like the first operand."""
    group = math.gcd(states.shape[2], _MAX_HEADS)
    block = (group, *states.shape[3:])

    def kernel(segments: Segments, _layer: Any, stored_ref: Any, refs: Any, *written: Any) -> None:
        (out_ref, new_ref, state_ref), segment = written, pl.program_id(1)

        @pl.when(segments.loads[segment] == 1)
        def _() -> None:
            state_ref[...] = new_ref[...] = stored_ref[...]

        advance(segments.starts[segment], segments.ends[segment], refs, out_ref, state_ref)

        @pl.when(segments.stores[segment] == 1)
        def _() -> None:
            new_ref[...] = state_ref[...]

    state_spec = pl.BlockSpec(
        (None, None, *block),
        lambda heads, segment, segments, layer: (layer[0], segments.slots[segment], heads, 0, 0),
    )
    outputs, states = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(one.shape, one.dtype) for one in (operands[0], states)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            # Never empty: a spare segment stores nothing, and leaves no block unwritten.
            grid=(states.shape[2] // group, jnp.maximum(segments.in_use[0], 1)),
            in_specs=[state_spec, specs],
            out_specs=[specs[0], state_spec],
            scratch_shapes=[pltpu.VMEM(block, jnp.float32)],
        ),
        input_output_aliases={len(segments) + 1: 1},
        interpret=interpret,
        name="gated_delta",
    )(segments, layer[None], states, operands)
    return outputs, states


gated_delta = functools.partial(
    run_both_forms, _recurrent, functools.partial(scan_prepared, _chunked)
)
