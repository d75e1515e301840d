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
from callwright.kernels_pallas.gated_delta.chunks import Chunks, scan_prepared
from callwright.kernels_pallas.gated_delta.schedule import CHUNK, Visits, run_both

HEAD_ALIGNMENT = 128

_MOST_HEADS = 8

_Pair = tuple[jax.Array, jax.Array]


def _recur(
    inputs: DeltaInputs, visits: Visits, states: jax.Array, layer: jax.Array, interpret: Any = False
) -> _Pair:
    queries, keys, values, log_decays, rates = inputs
    count, heads, _ = values.shape
    group = math.gcd(heads, _MOST_HEADS)

    def as_rows(part: jax.Array) -> jax.Array:
        return part.reshape(count, -1, group, part.shape[-1])

    # What varies along the state's rows must lie along sublanes, so a head's values are a column.
    per_head = (jnp.broadcast_to(x[..., None], keys.shape) for x in (jnp.exp(log_decays), rates))
    operands = [as_rows(values).mT, *map(as_rows, (queries, keys, *per_head))]
    specs = [
        pl.BlockSpec((None, None, *one.shape[2:]), lambda heads, visit, *_: (visit, heads, 0, 0))
        for one in operands
    ]
    outputs, states = _walk(_step, operands, specs, visits, states, layer, interpret)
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


def _scan(
    chunks: Chunks,
    decays: jax.Array,
    visits: Visits,
    states: jax.Array,
    layer: jax.Array,
    interpret: Any = False,
) -> _Pair:
    group = math.gcd(states.shape[2], _MOST_HEADS)

    def chunk_of(heads: Any, visit: Any, visits: Visits, _layer: Any) -> tuple[Any, ...]:
        return lax.div(visits.starts[visit], CHUNK), heads, 0, 0

    decays = jnp.broadcast_to(decays[..., None, None], (*decays.shape, 1, states.shape[-1]))
    specs = [pl.BlockSpec((None, group, *part.shape[2:]), chunk_of) for part in chunks]
    specs.append(
        pl.BlockSpec(
            (None, group, *decays.shape[2:]), lambda heads, visit, *_: (visit, heads, 0, 0)
        )
    )
    return _walk(_chunk, [*chunks, decays], specs, visits, states, layer, interpret)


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
    visits: Visits,
    states: jax.Array,
    layer: jax.Array,
    interpret: Any,
) -> _Pair:
    """The outputs have the first operand's shape and blocks."""
    group = math.gcd(states.shape[2], _MOST_HEADS)
    block = (group, *states.shape[3:])

    def kernel(
        visits: Visits,
        _layer: Any,
        stored_ref: Any,
        refs: Any,
        out_ref: Any,
        new_ref: Any,
        state_ref: Any,
    ) -> None:
        visit = pl.program_id(1)

        @pl.when(visits.loads[visit] == 1)
        def _() -> None:
            state_ref[...] = new_ref[...] = stored_ref[...]

        advance(visits.starts[visit], visits.ends[visit], refs, out_ref, state_ref)

        @pl.when(visits.stores[visit] == 1)
        def _() -> None:
            new_ref[...] = state_ref[...]

    state_spec = pl.BlockSpec(
        (None, None, *block),
        lambda heads, visit, visits, layer: (layer[0], visits.slots[visit], heads, 0, 0),
    )
    outputs, states = pl.pallas_call(
        kernel,
        out_shape=[jax.ShapeDtypeStruct(one.shape, one.dtype) for one in (operands[0], states)],
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=2,
            # Never empty: a spare visit stores nothing, and leaves no block unwritten.
            grid=(states.shape[2] // group, jnp.maximum(visits.in_use[0], 1)),
            in_specs=[state_spec, specs],
            out_specs=[specs[0], state_spec],
            scratch_shapes=[pltpu.VMEM(block, jnp.float32)],
        ),
        input_output_aliases={len(visits) + 1: 1},
        interpret=interpret,
        name="gated_delta",
    )(visits, layer[None], states, operands)
    return outputs, states


gated_delta = functools.partial(run_both, _recur, functools.partial(scan_prepared, _scan))
