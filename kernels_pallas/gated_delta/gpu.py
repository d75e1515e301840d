"""The gated delta rule for Hopper GPUs. A block keeps 64 rows of one head's state in registers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from callwright.kernels_pallas.gated_delta import DeltaInputs
from callwright.kernels_pallas.gated_delta.schedule import CHUNK, Chunks, Visits, run_both
from callwright.kernels_pallas.hopper import (
    PER_COLUMN,
    PER_ENTRY,
    PER_ROW,
    WGMMA_ROWS,
    across,
    add_product,
    stage,
    term_buffers,
)
from callwright.kernels_pallas.precision import bfloat16_terms

HEAD_ALIGNMENT = 64

_TERMS = 2  # the state is float32, and its errors would add up

_Pair = tuple[jax.Array, jax.Array]


def _recur(
    inputs: DeltaInputs, visits: Visits, states: jax.Array, layer: jax.Array, interpret: Any = None
) -> _Pair:
    count, heads, value_size = inputs.values.shape
    # A sequence's first visit makes all its visits.
    index = jnp.arange(count)
    firsts = jnp.where((visits.loads == 1) | (index >= visits.in_use), index, count)
    following = lax.cummin(jnp.append(firsts[1:], count), reverse=True)
    lengths = jnp.where((firsts == index) & (index < visits.in_use), following - index, 0)
    states_ref = jax.new_ref(states)
    outputs = plgpu.kernel(
        _recurrent_kernel,
        out_type=jax.ShapeDtypeStruct(inputs.values.shape, jnp.float32),
        grid=(count, heads, value_size // WGMMA_ROWS),
        grid_names=("visit", "head", "part"),
        interpret=interpret,
        kernel_name="gated_delta_recurrent",
    )(
        layer[None],
        lengths,
        visits.slots,
        visits.stores,
        *inputs._replace(log_decays=jnp.exp(inputs.log_decays)),
        states_ref,
    )
    return outputs, jax.freeze(states_ref)


def _recurrent_kernel(
    layer_ref: Any,
    lengths_ref: Any,
    slots_ref: Any,
    stores_ref: Any,
    queries_ref: Any,
    keys_ref: Any,
    values_ref: Any,
    decays_ref: Any,
    rates_ref: Any,
    states_ref: Any,
    out_ref: Any,
) -> None:
    first, head = lax.axis_index("visit"), lax.axis_index("head")
    rows = pl.ds(lax.axis_index("part") * WGMMA_ROWS, WGMMA_ROWS)

    @pl.when(lengths_ref[first] > 0)
    def _() -> None:
        place = layer_ref[0], slots_ref[first], head, rows

        def advance(visit: Any, state: Any) -> Any:
            query, key = (
                lax.broadcast_in_dim(_load(ref.at[visit, head], PER_COLUMN), state.shape, [1])
                for ref in (queries_ref, keys_ref)
            )
            value = _load(values_ref.at[visit, head, rows], PER_ROW)
            state *= decays_ref[visit, head]
            state += (
                across(rates_ref[visit, head] * (value - (state * key).sum(axis=1)), state) * key
            )
            out_ref[visit, head, rows] = (state * query).sum(axis=1)

            @pl.when(stores_ref[visit] == 1)
            def _() -> None:
                states_ref[place] = state

            return state

        lax.fori_loop(first, first + lengths_ref[first], advance, _load(states_ref.at[place]))


def _scan(
    chunks: Chunks,
    decays: jax.Array,
    visits: Visits,
    states: jax.Array,
    layer: jax.Array,
    interpret: Any = None,
) -> _Pair:
    _, _, heads, value_size, key_size = states.shape
    states_ref = jax.new_ref(states)
    outputs = plgpu.kernel(
        _chunked_kernel,
        out_type=jax.ShapeDtypeStruct(chunks.values.shape, jnp.float32),
        scratch_types=[term_buffers(CHUNK, n, _TERMS) for n in (key_size, key_size, CHUNK)],
        grid=(heads, value_size // WGMMA_ROWS),
        grid_names=("head", "part"),
        interpret=interpret,
        kernel_name="gated_delta_chunked",
    )(layer[None], decays, states_ref, *visits, *chunks)
    return outputs, jax.freeze(states_ref)


def _chunked_kernel(layer_ref: Any, decays_ref: Any, states_ref: Any, *refs: Any) -> None:
    *operands, out_ref, key_buffers, query_buffers, square_buffers = refs
    split = len(Visits._fields)
    visits, chunks = Visits(*operands[:split]), Chunks(*operands[split:])
    head, rows = lax.axis_index("head"), pl.ds(lax.axis_index("part") * WGMMA_ROWS, WGMMA_ROWS)

    def zeros(width: int) -> jax.Array:
        block: jax.Array = plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, width), jnp.float32), PER_ENTRY)
        return block

    def advance(visit: Any, state: jax.Array) -> jax.Array:
        start, place = visits.starts[visit], (layer_ref[0], visits.slots[visit], head, rows)
        chunk = lax.div(start, CHUNK)
        state = lax.cond(
            visits.loads[visit] == 1, lambda: _load(states_ref.at[place]), lambda: state
        )

        def transposed(ref: Any, buffers: list[Any]) -> list[Any]:
            return [one.transpose((1, 0)) for one in stage(ref.at[chunk, head], buffers)]

        # Both pass through registers, which have no room for them beside the state's terms.
        erasers = transposed(chunks.erasers, key_buffers)
        queries = transposed(chunks.queries, query_buffers)
        state_terms = bfloat16_terms(state, _TERMS)
        erased, outputs = (
            add_product(zeros(CHUNK), state_terms, one) for one in (erasers, queries)
        )
        offsets = plgpu.broadcasted_iota(jnp.int32, erased.shape, 1, layout=PER_ENTRY)
        is_own = (offsets >= start - chunk * CHUNK) & (offsets < visits.ends[visit] - chunk * CHUNK)
        updates = jnp.where(is_own, _load(chunks.values.at[chunk, head, rows]) - erased, 0.0)
        update_terms = bfloat16_terms(updates, _TERMS)
        outputs = add_product(outputs, update_terms, transposed(chunks.mixing, square_buffers))
        # An earlier visit may have had other columns of this chunk. No registers can keep them.
        earlier_outputs = _load(out_ref.at[chunk, head, rows])
        out_ref[chunk, head, rows] = jnp.where(is_own, outputs, earlier_outputs)
        keys = stage(chunks.keys.at[chunk, head], key_buffers)
        state = add_product(state * decays_ref[visit, head], update_terms, keys)

        @pl.when(visits.stores[visit] == 1)
        def _() -> None:
            states_ref[place] = state

        return state

    lax.fori_loop(0, visits.in_use[0], advance, zeros(states_ref.shape[-1]))


def _load(ref: Any, layout: Any = PER_ENTRY) -> jax.Array:
    block: jax.Array = plgpu.load(ref, layout=layout, optimized=False)
    return block


gated_delta = functools.partial(run_both, _recur, _scan)
